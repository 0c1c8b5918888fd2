-- Corrects an answer where Dynamo's frontend departs from OpenAI's API: its errors, and its log-probabilities.

local REPLACEMENT = "\239\191\189" -- U+FFFD

-- The frontend's errors lack the `error` object that OpenAI's clients read. And while it has no decode worker it closes
-- its endpoints, with an empty 404. A 503 is the truth, and makes clients try again.
local function correct_error(handle, status, note)
  local body = handle:body(true)
  local text = body:getBytes(0, body:length())
  if text:sub(1, 11) == '{"message":' then note("has_reached_a_model", true) end
  if status == 404 and text == "" then
    status, text = 503, '{"message":"This model has no worker just now.","type":"","code":503}'
    handle:headers():replace("content-type", "application/json")
  elseif status == 529 then -- overload, in a status that few clients know, and that the gateway does not retry
    note("is_overloaded", true)
    status, text = 503, text:gsub('"code":529', '"code":503', 1)
  end
  handle:headers():replace(":status", status)
  if (status == 503 or status == 429) and not handle:headers():get("retry-after") then
    handle:headers():add("retry-after", "1")
  end
  if text:sub(1, 11) == '{"message":' then
    local kind = status < 500 and "invalid_request_error" or "server_error"
    text = '{"error":' .. text:gsub(',"type":"[^"]*"', ',"type":"' .. kind .. '","param":null', 1) .. "}"
  end
  handle:headers():replace("content-length", body:setBytes(text))
end

local function is_partial(token) return token:raw():find(REPLACEMENT, 1, true) end
local function is_bytes(token) return token:raw():sub(1, 10) == '"bytes:\\\\x' end

-- The frontend gives a chosen token that is part of a character as U+FFFD, and lists it so among the likeliest too.
-- The worker's own entry for it, which is right, comes first in that list.
local function correct_chat_tokens(content, edits)
  for place in content:items() do
    local likeliest, kept = place:get("top_logprobs"), {}
    local chosen = likeliest and likeliest:items()()
    if chosen and is_bytes(chosen:get("token")) and is_partial(place:get("token")) then
      for entry in likeliest:items() do
        if entry:get("token"):raw() ~= place:get("token"):raw() then kept[#kept + 1] = entry:raw() end
      end
      edits[#edits + 1] = place:get("token"):replaced(chosen:get("token"):raw())
      edits[#edits + 1] = place:get("bytes"):replaced(chosen:get("bytes"):raw())
      edits[#edits + 1] = likeliest:replaced("[" .. table.concat(kept, ",") .. "]")
    end
  end
end

-- A character is counted at its first byte.
local function characters_in(token)
  if not is_bytes(token) then return token:length() end
  return select(2, token:raw():gsub("x[0-7c-f]%x", ""))
end

-- Likewise for a completion, which also lacks `text_offset`. Gives the offset after its last token.
local function correct_completion_tokens(logprobs, offset, edits)
  local offsets, next_likeliest = {}, logprobs:get("top_logprobs"):items()
  for token in logprobs:get("tokens"):items() do
    local likeliest, kept = next_likeliest(), {}
    local chosen = likeliest and select(3, likeliest:members()())
    if chosen and is_bytes(chosen) and is_partial(token) then
      for _, value, key in likeliest:members() do
        if key:raw() ~= token:raw() then kept[#kept + 1] = key:raw() .. ":" .. value:raw() end
      end
      edits[#edits + 1] = token:replaced(chosen:raw())
      edits[#edits + 1] = likeliest:replaced("{" .. table.concat(kept, ",") .. "}")
      token = chosen
    end
    offsets[#offsets + 1], offset = offset, offset + characters_in(token)
  end
  edits[#edits + 1] = logprobs:get("text_offset"):replaced("[" .. table.concat(offsets, ",") .. "]")
  return offset
end

-- `offsets` has each choice's length so far.
local function with_right_logprobs(json, offsets)
  local root, edits = Json.at(json, 1), {}
  local choices = root and root:get("choices")
  if not choices then return json end
  for choice in choices:items() do
    local logprobs, index = choice:get("logprobs"), choice:get("index"):number()
    if logprobs and logprobs:get("text_offset") then
      offsets[index] = correct_completion_tokens(logprobs, offsets[index] or 0, edits)
    elseif logprobs and logprobs:get("content") and logprobs:raw():find(REPLACEMENT, 1, true) then
      correct_chat_tokens(logprobs:get("content"), edits)
    end
  end
  return Json.edited(json, edits)
end

local function with_right_events(events, offsets)
  return (events:gsub("data: ({[^\n]*)", function(json) return "data: " .. with_right_logprobs(json, offsets) end))
end
