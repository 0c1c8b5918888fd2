-- Envoy's Lua filter, for where Dynamo's frontend departs from OpenAI's API.

local function null_or(...)
  local patterns = { "null", ... }
  return function(value)
    for _, pattern in ipairs(patterns) do
      if value:find("^" .. pattern) then return true end
    end
  end
end

local function count(value)
  return tonumber((value or ""):match("^%d+"))
end

-- Fields that the frontend would drop. Each has a test for the values that ask for nothing, and advice for the others.
local UNSUPPORTED = {
  { "logit_bias", null_or("{%s*}") },
  { "suffix", null_or('""') },
  { "echo", null_or("false") },
  { "audio", null_or() },
  { "web_search_options", null_or() },
  { "functions", null_or(), "; use `tools`" },
  { "function_call", null_or(), "; use `tool_choice`" },
  { "modalities", null_or("%[%s*%]", '%[%s*"text"%s*%]'), ", except for text" },
  {
    "best_of",
    function(value, fields) return (count(value) or 1) <= (count(fields.n) or 1) end,
    "; ask for `n` choices with `logprobs`, and pick one",
  },
  {
    "top_logprobs",
    function(value, fields) return (count(value) or 0) == 0 or (fields.logprobs or ""):find("^true") end,
    " without `logprobs: true`",
  },
}

local function closing_quote(json, at)
  repeat
    at = json:find('"', at + 1, true)
    if not at then return #json end
    local before = at - 1
    while json:byte(before) == 92 do before = before - 1 end
  until (at - before) % 2 == 1 -- after an even number of backslashes
  return at
end

-- The beginning of each top-level value, by its key. Envoy's JSON filter cannot tell an empty object from a full one.
local function top_level_fields(json)
  local fields, depth, at = {}, 0, json:find("{", 1, true)
  while at do
    local sign = json:sub(at, at)
    if sign == '"' then
      local close = closing_quote(json, at)
      local _, colon = json:find("^%s*:%s*", close + 1)
      if colon and depth == 1 then fields[json:sub(at + 1, close - 1)] = json:sub(colon + 1, colon + 200) end
      at = close
    else
      depth = depth + (sign == "{" and 1 or -1)
    end
    at = json:find('[{}"]', at + 1)
  end
  return fields
end

function envoy_on_request(handle)
  local body = handle:headers():get(":path"):find("/completions", 1, true) and handle:body()
  if not body then return end
  local json, fields = body:getBytes(0, body:length()), nil
  -- The frontend is told to end every stream with its usage, which a client that did not ask would trip over.
  if not json:find('"include_usage"%s*:%s*true') then
    handle:streamInfo():dynamicMetadata():set("trimtab", "hides_usage", true)
  end
  for _, rule in ipairs(UNSUPPORTED) do
    local name, asks_for_nothing, advice = unpack(rule)
    if json:find('"' .. name .. '"', 1, true) then -- most bodies have none of them, and need not be read
      fields = fields or top_level_fields(json)
      if fields[name] and not asks_for_nothing(fields[name], fields) then
        return handle:respond({ [":status"] = "400" }, "`" .. name .. "` is not supported" .. (advice or "") .. ".")
      end
    end
  end
end

-- The frontend's errors lack the `error` object that OpenAI's clients read. And while it has no decode worker it closes
-- its endpoints, with an empty 404. A 503 is the truth, and makes clients try again.
function envoy_on_response(handle)
  local status = tonumber(handle:headers():get(":status"))
  if status < 400 then return end
  local body = handle:body(true)
  local text = body:getBytes(0, body:length())
  if status == 404 and text == "" then
    status, text = 503, '{"message":"This model has no worker just now.","type":"","code":503}'
    handle:headers():replace(":status", "503")
    handle:headers():replace("content-type", "application/json")
  end
  if (status == 503 or status == 429) and not handle:headers():get("retry-after") then handle:headers():add("retry-after", "1") end
  if text:sub(1, 11) == '{"message":' then
    local kind = status < 500 and "invalid_request_error" or "server_error"
    text = text:gsub(',"type":"[^"]*"', ',"type":"' .. kind .. '","param":null', 1)
    handle:headers():replace("content-length", body:setBytes('{"error":' .. text .. "}"))
  end
end
