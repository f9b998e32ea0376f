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

-- Beside the lines are the findings, and the replies that came after their request's block was closed.
function Notes.new()
  local notes = { open = {}, lines = ByteArray.new(), starts = {}, ends = {}, breaches = {}, responses = {} }
  return setmetatable(notes, Notes)
end

local function close_block(self)
  local lines, count = {}, 0
  for number, note in pairs(self.open) do
    local sender, phase, label = note.sender, note.phase or -1, note.label.line
    count = count + 1
    if note.request then
      lines[count] = format("%d %d %d %s <%d %.9f", number, sender, phase, label, note.request, note.wait)
    else
      lines[count] = format("%d %d %d %s >%d", number, sender, phase, label, note.response or 0)
    end
    if note.kind then note.late_responses = self.responses end
    if note.breach then self.breaches[number] = note.breach end
  end
  self.starts[self.block] = self.lines:len()
  self.lines:append(ByteArray.new(table.concat(lines, "\n"), true))
  self.ends[self.block], self.open = self.lines:len(), {}
end

local function read_block(self, block)
  local notes, start = {}, self.starts[block]
  for line in self.lines:raw(start, self.ends[block] - start):gmatch("[^\n]+") do
    local number, sender, phase, channel, coordinator, candidate = line:match(("(%S+) ?"):rep(6))
    local request, wait = line:match("<(%d+) (%S+)")
    notes[tonumber(number)] = {
      sender = tonumber(sender),
      phase = phase ~= "-1" and tonumber(phase) or nil,
      label = text.label(tonumber(channel), coordinator, candidate),
      request = request and tonumber(request),
      wait = wait and tonumber(wait),
      response = tonumber(line:match(">([1-9]%d*)") or ""),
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
  if not self.starts[block] then return self.open[number] end
  if self.block_read ~= block then
    self.block_read, self.read = block, read_block(self, block)
  end
  local note = self.read[number]
  if note then
    note.breach, note.response = self.breaches[number], note.response or self.responses[number]
  end
  return note
end

return Notes
