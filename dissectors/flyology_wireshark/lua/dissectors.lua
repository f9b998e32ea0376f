-- Where Wireshark calls the plugin: by name for link type 252; by heuristic or Decode As for TCP.

local use = ...
local protocols, tracker, tagged, tcp = use("protocols"), use("tracker"), use("tagged"), use("tcp")
local flyology, flyology_event = protocols.flyology, protocols.flyology_event

local EXPORTED_PDU = wtap_encaps.WIRESHARK_UPPER_PDU
local is_following_again

local function reset(again)
  is_following_again = again
  tracker.reset()
  tagged.reset(again)
  tcp.reset(again)
end

function flyology.init() reset(false) end

-- Whether this packet has yet to be followed. The first pass of `tshark -2` hides TCP's sequence numbers, so
-- then the second follows everything again. Likewise if another plugin made the first look final.
local function is_new(pinfo)
  if is_following_again or not pinfo.visited then return true end
  if tcp.lacked_numbers or tagged.drops_notes then reset(true) end
  return is_following_again
end

function flyology.dissector(tvb, pinfo, root)
  if pinfo.match_uint == EXPORTED_PDU then
    tagged.dissect_frame(tvb, pinfo, root, is_new(pinfo))
  elseif not pinfo.in_error_pkt then -- as a segment that ICMP quotes is
    tcp.dissect(tvb, pinfo, root, is_new(pinfo))
  end
end

function flyology_event.dissector(tvb, pinfo, root) tagged.dissect_event(tvb, pinfo, root, is_new(pinfo)) end

flyology:register_heuristic("tcp", function(tvb, pinfo, root)
  if not tcp.is_flyology(tvb, pinfo, is_new(pinfo)) or pinfo.in_error_pkt then return false end
  pinfo.conversation = flyology
  tcp.dissect(tvb, pinfo, root, is_new(pinfo))
  return true
end)

DissectorTable.get("tcp.port"):add_for_decode_as(flyology)
reset(false)

-- Each field in a tree leaves garbage. Lua 5.2 clears it sooner in whole cycles than in small steps.
if _VERSION == "Lua 5.2" then
  collectgarbage("setpause", 150)
  collectgarbage("setstepmul", 100000)
end

return protocols
