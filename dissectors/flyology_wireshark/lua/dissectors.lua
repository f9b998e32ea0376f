-- Where Wireshark calls the plugin: by name for link type 252; by heuristic or Decode As for TCP.

local use = ...
local protocols, tracker, tagged, tcp = use("protocols"), use("tracker"), use("tagged"), use("tcp")
local flyology, flyology_event = protocols.flyology, protocols.flyology_event

local EXPORTED_PDU = wtap_encaps.WIRESHARK_UPPER_PDU
local is_following_again

local function reset(again)
  is_following_again = again
  tracker.reset(again)
  tagged.reset()
  tcp.reset()
end

function flyology.init()
  reset(false)
end

-- The first pass of `tshark -2` hides TCP's sequence numbers, so then the second follows everything again.
local function begin_packet(pinfo)
  if tcp.lacked_numbers and not is_following_again and pinfo.visited then reset(true) end
end

local function is_new(pinfo)
  return is_following_again or not pinfo.visited
end

function flyology.dissector(tvb, pinfo, root)
  begin_packet(pinfo)
  if pinfo.match_uint == EXPORTED_PDU then
    tagged.dissect_frame(tvb, pinfo, root)
  elseif not pinfo.in_error_pkt then -- as a segment that ICMP quotes is
    tcp.dissect(tvb, pinfo, root, is_new(pinfo))
  end
end

function flyology_event.dissector(tvb, pinfo, root)
  begin_packet(pinfo)
  tagged.dissect_event(tvb, pinfo, root)
end

flyology:register_heuristic("tcp", function(tvb, pinfo, root)
  begin_packet(pinfo)
  if not tcp.is_flyology(tvb, pinfo, is_new(pinfo)) or pinfo.in_error_pkt then return false end
  pinfo.conversation = flyology
  tcp.dissect(tvb, pinfo, root, is_new(pinfo))
  return true
end)

DissectorTable.get("tcp.port"):add_for_decode_as(flyology)
reset(false)

return protocols
