-- Passes an answer on, corrected, and notes its `usage` and when its text came for the access log. Quotes in a JSON
-- string are escaped, so no text that a model writes can match these patterns.

local OVERLAP = 1000 -- bytes; a `usage` object is shorter, so one that two chunks share is seen whole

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

local function count_in(usage, name) return tonumber(usage:match('"' .. name .. '":(%d+)')) or 0 end

-- A mock worker that takes over a stream counts the answer so far as part of the prompt. A real one does not.
local function with_prompt_tokens(usage, prompt)
  if count_in(usage, "prompt_tokens") <= prompt then return usage end
  local counts = {
    prompt_tokens = prompt,
    total_tokens = prompt + count_in(usage, "completion_tokens"),
    cached_tokens = math.min(count_in(usage, "cached_tokens"), prompt),
  }
  return (usage:gsub('"([%a_]+)":%d+', function(name) return counts[name] and string.format('"%s":%d', name, counts[name]) end))
end

-- Gives a function that notes the usage in one event of a completion's stream, and returns the event as the client
-- asked for it. Everything is noted at once, since this script is not resumed when a client hangs up.
local function completion_meter(note, asked)
  local prompts, begun, prompt_tokens, cached_tokens, output_tokens = {}, 0, 0, 0, 0
  local function count_so_far(event, usage)
    local id = event:match('"id":"([^"]*)"') or "" -- each of several prompts has its own
    local prompt, written = prompts[id], count_in(usage, "completion_tokens")
    if not prompt then
      prompt = { tokens = count_in(usage, "prompt_tokens"), written = 0 }
      prompts[id], begun = prompt, begun + 1
      prompt_tokens, cached_tokens = prompt_tokens + prompt.tokens, cached_tokens + count_in(usage, "cached_tokens")
      note("begun_prompts", begun)
      note("prompt_tokens", prompt_tokens)
      note("cached_tokens", cached_tokens)
    end
    output_tokens, prompt.written = output_tokens + written - prompt.written, written
    note("output_tokens", output_tokens)
    return prompt.tokens
  end
  return function(event)
    local at = event:find('"usage":{', 1, true)
    local usage = at and event:match("^%b{}", at + 8)
    if not usage then return nil end
    local is_last = event:find('"choices":[]', 1, true)
    local prompt = is_last and prompt_tokens or count_so_far(event, usage)
    local shown = "null"
    if is_last or asked.shows_running_usage then
      shown = asked.is_mock and prompt > 0 and with_prompt_tokens(usage, prompt) or usage
    end
    if is_last then note("usage", shown) end
    if is_last and asked.hides_usage then return "" end
    return event:sub(1, at + 7) .. shown .. event:sub(at + 8 + #usage)
  end
end

local function meter_stream(handle, note, asked)
  local rest, chunks, last_ms, offsets = "", 0, nil, {}
  local metered = asked.is_completion and completion_meter(note, asked)
  for chunk in handle:bodyChunks() do
    local events
    events, rest = whole_events(rest .. chunk:getBytes(0, chunk:length()))
    if has_any(events, TEXT) then
      chunks, last_ms = chunks + 1, handle:timestamp()
      if chunks == 1 then note("first_ms", last_ms) end
      if not metered then note("chunks", chunks) end
    end
    if has_any(events, FAILED) then note("has_failed", true) end
    if has_any(events, FINISHED) then
      note("has_finished", true)
      if last_ms then note("last_ms", last_ms) end
    end
    if metered then
      events = events:gsub("[^\n]+\n\n", metered)
      chunk:setBytes(asked.has_logprobs and with_right_events(events, offsets) or events)
    elseif last_ms and last_usage(events) then
      note("usage", last_usage(events))
      note("last_ms", last_ms)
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
