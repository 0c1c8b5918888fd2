-- Passes an answer on, corrected, and notes its `usage` and when its text came for the access log. Quotes in a JSON
-- string are escaped, so no text that a model writes can match these patterns.

local OVERLAP = 1000 -- bytes; a `usage` object is shorter, so one that two chunks share is seen whole
local NOTE_EVERY = 16 -- chunks. When a client hangs up, this script is not resumed

local TEXT = { '"delta":', '"choices":[{' }
local FAILED = { 'data: {"error"', "event: error\n", "event: response.failed\n" }
-- Many clients hang up at one of these, before the stream's end.
local FINISHED = { '"finish_reason":"', "event: message_stop\n", '"output_tokens_details":{' }

local function has_any(events, signs)
  for _, sign in ipairs(signs) do
    if events:find(sign, 1, true) then return true end
  end
end

local function last_usage(text)
  local usage, at = nil, text:find('"usage":{', 1, true)
  while at do
    usage = text:match("^%b{}", at + 8) or usage
    at = text:find('"usage":{', at + 1, true)
  end
  return usage
end

local function without_usage(events)
  return (events:gsub("[^\n]+\n\n", function(event)
    if event:find('"choices":[]', 1, true) and event:find('"usage":{', 1, true) then return "" end
  end))
end

local function meter_stream(handle, note, asked)
  local rest, chunks, last_ms, offsets = "", 0, nil, {}
  for chunk in handle:bodyChunks() do
    local was_whole, events = rest == "", nil
    events, rest = whole_events(rest .. chunk:getBytes(0, chunk:length()))
    if has_any(events, TEXT) then
      chunks, last_ms = chunks + 1, handle:timestamp()
      if chunks == 1 then note("first_ms", last_ms) end
      if chunks % NOTE_EVERY == 0 then note("chunks", chunks) end
    end
    if has_any(events, FAILED) then note("has_failed", true) end
    if has_any(events, FINISHED) then note("has_finished", true) end
    local usage = last_usage(events)
    if usage and last_ms then
      note("usage", usage)
      note("last_ms", last_ms)
    end
    if asked.has_logprobs or (asked.hides_usage and (usage or not was_whole or rest ~= "")) then
      if asked.has_logprobs then events = with_right_events(events, offsets) end
      chunk:setBytes(asked.hides_usage and usage and without_usage(events) or events)
    end
  end
end

local function meter_body(handle, note)
  local rest = ""
  for chunk in handle:bodyChunks() do
    local text = rest .. chunk:getBytes(0, chunk:length())
    local usage = last_usage(text)
    if usage then note("usage", usage) end
    rest = text:sub(-OVERLAP)
  end
  note("has_finished", true)
end

function envoy_on_response(handle)
  local function notes() return handle:streamInfo():dynamicMetadata() end -- which is not valid after a wait
  local function note(name, value) notes():set("meter", name, value) end
  local status, asked = tonumber(handle:headers():get(":status")), notes():get("trimtab") or {}
  if status >= 400 then return correct_error(handle, status, note) end
  if status ~= 200 then return end
  note("has_reached_a_model", true)
  if is_stream(handle:headers()) then return meter_stream(handle, note, asked) end
  if not asked.has_logprobs then return meter_body(handle, note) end
  local body = handle:body(true)
  local json = body:getBytes(0, body:length())
  local usage = last_usage(json)
  if usage then note("usage", usage) end
  note("has_finished", true)
  handle:headers():replace("content-length", body:setBytes(with_right_logprobs(json, {})))
end
