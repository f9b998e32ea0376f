-- Keep each packet's note for later passes.
--
-- Wireshark makes garbage for every field, and collecting it is slow when Lua's heap is large. So only one
-- block of notes is held as tables. The others are lines of text in a ByteArray, outside that heap.

local use = ...
local text = use("text")
local format, floor = string.format, math.floor

local BLOCK_PACKETS = 128

local Notes = {}
Notes.__index = Notes

function Notes.new()
  return setmetatable({ open = {}, lines = ByteArray.new(), places = {}, rare = {} }, Notes)
end

-- A note with a finding is kept whole, and so is a command that is answered after its block was closed.
local function close_block(self)
  local lines = {}
  for number, note in pairs(self.open) do
    note.keep_in, self.rare[number] = self.rare, note.breach and note
    local head = format("%d %d %d %s", number, note.sender, note.phase or -1, note.label.line)
    lines[#lines + 1] = note.request and format("%s <%d %.9f", head, note.request, note.wait)
      or note.response and format("%s >%d", head, note.response)
      or head
  end
  local block = table.concat(lines, "\n")
  self.places[self.block] = format("%.0f %d", self.lines:len(), #block)
  self.lines:append(ByteArray.new(block, true))
  self.open = {}
end

local function read_block(self, block)
  local notes, start, size = {}, self.places[block]:match("(%d+) (%d+)")
  for line in self.lines:raw(tonumber(start), tonumber(size)):gmatch("[^\n]+") do
    local number, sender, phase, channel, coordinator, candidate = line:match(("(%S+) ?"):rep(6))
    local request, wait = line:match("<(%d+) (%S+)")
    notes[tonumber(number)] = {
      sender = tonumber(sender),
      phase = phase ~= "-1" and tonumber(phase) or nil,
      label = text.label(tonumber(channel), coordinator, candidate),
      request = request and tonumber(request),
      wait = wait and tonumber(wait),
      response = tonumber(line:match(">(%d+)") or ""),
    }
  end
  return notes
end

-- Notes come in the order of their packets.
function Notes:put(number, note)
  local block = floor(number / BLOCK_PACKETS)
  if self.block and self.block ~= block then close_block(self) end
  self.block, self.open[number] = block, note
  return note
end

function Notes:get(number)
  local block = floor(number / BLOCK_PACKETS)
  if not self.places[block] then return self.open[number] end
  if self.block_read ~= block then
    self.block_read, self.read = block, read_block(self, block)
  end
  return self.rare[number] or self.read[number]
end

return Notes
