-- Notes how much work a request asks for, and asks the gateway's sidecar whether it may go on.

local BYTES_PER_TOKEN, MOST_ANSWERS, MOST_TOKENS = 4, 100000, 2 ^ 30
local TEXT_FIELDS = { "messages", "prompt", "input", "system", "instructions", "tools" }
local MEDIA = { image_url = true, input_image = true, image = true, video_url = true, audio_url = true }
local ASK_MS, WAIT_MS, ASK_AGAIN = 3000, 10000, "202"
-- Each of Envoy's threads has its own copy of this script, and so its own address for this table.
local tickets = { count = 0 }

local function whole_number(value, most)
  local number = value and value:number()
  return number and number >= 1 and math.floor(math.min(number, most)) or nil
end

-- An image's bytes say nothing of its tokens.
local function media_in(turns)
  local count, bytes = 0, 0
  for turn in turns:items() do
    for part in (turn:get("content") or turn):items() do
      if MEDIA[part:word_of("type") or ""] then count, bytes = count + 1, bytes + part.last - part.first end
    end
  end
  return count, bytes
end

-- A list of numbers is one prompt, as token ids.
local function prompts_in(prompt)
  local count = 0
  for item in prompt:items() do
    if item:number() then return 1 end
    count = count + 1
    if count == MOST_ANSWERS then break end
  end
  return math.max(count, 1)
end

local function size_of(handle, json, fields)
  local context = handle:metadata():get("context_tokens") or 0
  local size = { images = 0, prompts = fields.prompt and prompts_in(fields.prompt) or 1 }
  local bytes, turns = 0, fields.messages or fields.input
  for _, name in ipairs(TEXT_FIELDS) do bytes = bytes + (fields[name] and fields[name].last - fields[name].first or 0) end
  if turns and (json:find('_url"', 1, true) or json:find('image"', 1, true)) then
    local media_bytes
    size.images, media_bytes = media_in(turns)
    bytes = bytes - media_bytes
  end
  size.prompt_estimate = math.min(math.ceil(bytes / BYTES_PER_TOKEN), context * size.prompts, MOST_TOKENS)
  size.answers = math.min(size.prompts * (whole_number(fields.n, MOST_ANSWERS) or 1), MOST_ANSWERS)
  size.max_tokens = whole_number(fields.max_completion_tokens, context) or whole_number(fields.max_tokens, context)
    or whole_number(fields.max_output_tokens, context) or handle:metadata():get("max_tokens") or 0
  return size
end

local function note_size(handle, size, is_stream)
  local notes = handle:streamInfo():dynamicMetadata()
  notes:set("meter", "prompt_estimate", size.prompt_estimate)
  notes:set("meter", "max_tokens", size.max_tokens)
  if size.images > 0 then notes:set("meter", "images", size.images) end
  if size.prompts > 1 then notes:set("meter", "prompts", size.prompts) end
  if size.answers > 1 then notes:set("meter", "answers", size.answers) end
  if is_stream then notes:set("meter", "is_stream", true) end
end

local function question_about(handle, size, limits)
  tickets.count = tickets.count + 1
  local ticket = string.format("%p-%d-%d", tickets, handle:timestamp(), tickets.count)
  handle:streamInfo():dynamicMetadata():set("meter", "ticket", ticket)
  local headers = handle:headers()
  local is_batch = headers:get("x-batch") ~= nil or headers:get("x-dynamo-meta-policy-class") == "batch"
  return string.format(
    '{"ticket":"%s","client":"%s","model":%s,"prompt_tokens":%d,"images":%d,"max_tokens":%d,"answers":%d,"is_batch":%s,%s}',
    ticket, headers:get("x-trimtab-client"), handle:metadata():get("model"), size.prompt_estimate, size.images,
    size.max_tokens, size.answers, tostring(is_batch), limits
  )
end

-- Serving outlives the sidecar: any answer but its own refusal, which has a `retry-after`, lets the request go on.
local function wait_for_admission(handle, size)
  local limits = (handle:streamInfo():dynamicMetadata():get("trimtab") or {}).limits
  if not (limits and handle:metadata():get("model")) then return end
  local question = question_about(handle, size, limits)
  local function call(path, timeout_ms)
    return handle:httpCall("sidecar", { [":method"] = "POST", [":path"] = path, [":authority"] = "sidecar" }, question, timeout_ms)
  end
  local answer, cause = call("/ask", ASK_MS)
  while answer[":status"] == ASK_AGAIN do answer, cause = call("/wait", WAIT_MS) end
  if answer[":status"] == "200" or not answer["retry-after"] then return end
  local notes = handle:streamInfo():dynamicMetadata()
  notes:set("trimtab", "excess", cause)
  notes:set("meter", "is_overloaded", true)
  handle:respond({ [":status"] = answer[":status"], ["retry-after"] = answer["retry-after"] }, cause)
end
