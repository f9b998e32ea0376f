-- flyshark's Wireshark plugin for Flyology's upgrade protocol. For Wireshark 4.0 to 4.6, so Lua 5.2 to 5.4.
--
-- This file loads the modules beside it. `flyshark wireshark install` writes them into `sources` instead,
-- because Wireshark runs every file in its plugin folder as a plugin of its own.

local sources = {}

local path = debug.getinfo(1, "S").source:sub(2)
local modules = {}

local function source_of(name)
  if not sources[name] then
    local file = io.open((path:match("^.*[/\\]") or "") .. name .. ".lua", "r")
    assert(file, "flyology.lua needs the files beside it; to copy it, run: flyshark wireshark install")
    sources[name] = file:read("*a")
    file:close()
  end
  return sources[name]
end

-- A module gets this function as its argument.
local function use(name)
  modules[name] = modules[name]
    or assert(load(source_of(name), "=flyology/" .. name .. ".lua", "t", _ENV))(use)
  return modules[name]
end

-- A protocol can be registered once, and an installed copy comes before one named with -X.
local first = _G.flyology_plugin
if not first then
  _G.flyology_plugin = { path = path, sources = sources }
  use("dissectors")
  return
end
for name, source in pairs(first.sources) do
  local found, ours = pcall(source_of, name)
  if not found or ours ~= source then
    report_failure(
      first.path
        .. " is another release of the Flyology plugin, and is used in place of "
        .. path
        .. "; run: flyshark wireshark install"
    )
    return
  end
end
