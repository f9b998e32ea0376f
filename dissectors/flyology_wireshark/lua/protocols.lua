-- Register the two protocols, with their fields and expert infos.

local use = ...
local T, codec = use("tables"), use("codec")

local protocols = {
  flyology = Proto("flyology", "Flyology"),
  flyology_event = Proto("flyology_event", "Flyology event"),
  fields = { flyology = {}, flyology_event = {} }, -- by the last part of their names
  experts = {}, -- by rule id
}

local CONSTRUCTORS = { text = "string", bytes = "bytes", seconds = "relative_time" }
local LINKS = { ["flyology.request_in"] = frametype.REQUEST, ["flyology.response_in"] = frametype.RESPONSE }

local function field_of(field)
  if CONSTRUCTORS[field.type] then return ProtoField[CONSTRUCTORS[field.type]](field.name, field.title) end
  if LINKS[field.name] then
    return ProtoField.framenum(field.name, field.title, base.NONE, LINKS[field.name])
  end
  return ProtoField[field.type](field.name, field.title, base.DEC, T.NAMES[field.names])
end

local listed = { flyology = {}, flyology_event = {} }
for _, field in ipairs(T.FIELDS) do
  local protocol, name = field.name:match("^(.-)%.(.*)$")
  protocols.fields[protocol][name] = field_of(field)
  table.insert(listed[protocol], protocols.fields[protocol][name])
end
for protocol, fields in pairs(listed) do
  protocols[protocol].fields = fields
end

local GROUPS = { frame = "MALFORMED", payload = "MALFORMED", sequence = "SEQUENCE", capture = "SEQUENCE" }
local experts = {}
for index, rule in ipairs(T.RULES) do
  local group = expert.group[GROUPS[rule.id:match("^%w+")] or "PROTOCOL"]
  local severity = rule.severity == codec.Severity.error and expert.severity.ERROR or expert.severity.WARN
  experts[index] =
    ProtoExpert.new("flyology.expert." .. rule.id, rule.id .. ": " .. rule.summary, group, severity)
  protocols.experts[rule.id] = experts[index]
end
protocols.flyology.experts = experts

return protocols
