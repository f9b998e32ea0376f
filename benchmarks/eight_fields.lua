-- The plugin's peer: a plain dissector of eight header fields, with no tests, payloads, events or analysis.

local flyology = Proto("flyology", "Flyology")

local KINDS = {
  "Hello", "Provision", "Expect_Capability", "Capability_Ready", "Capability_Adopted", "Prepared_Message",
  "Activate", "Ready_Message", "Start_Canary_Message", "Cancel_Message", "Admission_Revoked_Message",
  "Drained_Message", "Compensation_Message", "Promote_Message", "Drain_Message", "Commit_Message",
  "Failure_Message", "Shutdown_Message", "Acknowledgment",
}

local magic = ProtoField.uint32("flyology.magic", "Magic")
local version = ProtoField.uint16("flyology.version", "Version")
local kind = ProtoField.uint8("flyology.kind", "Kind", base.DEC, KINDS)
local coordinator = ProtoField.uint64("flyology.coordinator", "Coordinator")
local upgrade = ProtoField.uint64("flyology.upgrade", "Upgrade")
local candidate = ProtoField.uint64("flyology.candidate", "Candidate")
local sequence = ProtoField.uint64("flyology.sequence", "Sequence")
local length = ProtoField.uint16("flyology.length", "Payload length")
flyology.fields = { magic, version, kind, coordinator, upgrade, candidate, sequence, length }

function flyology.dissector(tvb, pinfo, root)
  if tvb:len() < 48 then return 0 end
  pinfo.cols.protocol = "Flyology"
  pinfo.cols.info = KINDS[tvb(6, 1):uint()] or "Unknown"
  local tree = root:add(flyology, tvb())
  tree:add(magic, tvb(0, 4))
  tree:add(version, tvb(4, 2))
  tree:add(kind, tvb(6, 1))
  tree:add(coordinator, tvb(8, 8))
  tree:add(upgrade, tvb(16, 8))
  tree:add(candidate, tvb(24, 8))
  tree:add(sequence, tvb(32, 8))
  tree:add(length, tvb(40, 2))
  return tvb:len()
end
