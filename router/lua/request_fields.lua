-- Sees that each field of a request is honoured, harmless or refused. Dynamo's frontend drops many in silence.
-- A rule takes a value that is not null, and gives nothing, or else the name at fault and advice.

local MAX_DEPTH = 128 -- the frontend's own

local function passes() end

local function refused_unless(asks_for_nothing, advice)
  return function(value, name, fields)
    if not asks_for_nothing(value, fields) then return name, advice end
  end
end

local function refused(advice) return refused_unless(Json.is_empty, advice) end

local function only(literal, advice)
  return refused_unless(function(value) return value:is(literal) end, advice)
end

local function count_of(value) return value and value:number() or 0 end

local function first_fault(members, rules, prefix, fields)
  for name, value in members do
    if not value:is("null") then
      local at_fault, advice = (rules[name] or rules["*"])(value, prefix .. name, fields)
      if at_fault then return at_fault, advice end
    end
  end
end

local function unknown(_, name) return name end

-- `accepted` are the fields that the frontend honours, or that cannot change an answer.
local function listed(accepted, rules)
  for name in accepted:gmatch("%S+") do rules[name] = passes end
  rules["*"] = rules["*"] or unknown
  return rules
end

local function object_of(accepted, rules)
  listed(accepted, rules)
  return function(value, name) return first_fault(value:members(), rules, name .. ".") end
end

local function without_audio_parts(messages)
  for message in messages:items() do
    for part in (message:get("content") or message):items() do
      if part:word_of("type") == "input_audio" then return "input_audio", "; use an `audio_url` part" end
    end
  end
end

local RENDERED_ITEMS = { message = true, function_call = true, function_call_output = true, reasoning = true }
local NOT_STORED = ": nothing is stored, so send the whole conversation each time"

local function only_rendered_items(input, name)
  for item in input:items() do
    local kind = item:word_of("type") or (item:get("role") and "message" or "item_reference")
    if not RENDERED_ITEMS[kind] then return name, " with an item of the type " .. kind:sub(1, 40) end
  end
end

local function without_logprobs(include, name)
  for item in include:items() do
    if item:word() == "message.output_text.logprobs" then return name, " for logprobs; use /v1/chat/completions" end
  end
end

local function ending_with_the_user(messages, name)
  local last
  for message in messages:items() do last = message end
  if last and last:word_of("role") == "assistant" then
    return name, " with a last turn of the assistant; use /v1/chat/completions with `continue_final_message`"
  end
end

-- Here the frontend itself refuses what it does not know.
local COMPLETIONS = listed("*", {
  logit_bias = refused(),
  suffix = refused(),
  echo = only("false"),
  audio = unknown,
  web_search_options = unknown,
  functions = refused("; use `tools`"),
  function_call = only('"none"', "; use `tool_choice`"),
  messages = without_audio_parts,
  modalities = refused_unless(function(value)
    return value:is_empty() or value.text:find('^%[%s*"text"%s*%]', value.first)
  end, ", except for text"),
  best_of = refused_unless(function(value, fields)
    return count_of(value) <= math.max(count_of(fields.n), 1)
  end, "; ask for `n` choices with `logprobs`, and pick one"),
  top_logprobs = refused_unless(function(value, fields)
    return count_of(value) == 0 or (fields.logprobs and fields.logprobs:is("true"))
  end, " without `logprobs: true`"),
})

local RESPONSES = listed(
  [[model instructions max_output_tokens temperature top_p stream stream_options tools tool_choice parallel_tool_calls
    metadata user safety_identifier service_tier prompt_cache_key prompt_cache_retention prompt_cache_options
    nvext chat_template_args chat_template_kwargs]],
  {
    input = only_rendered_items,
    include = without_logprobs,
    top_logprobs = only("0", "; use /v1/chat/completions"),
    text = object_of("format", { verbosity = only('"medium"') }),
    reasoning = object_of("effort summary generate_summary", { context = only('"auto"'), mode = only('"standard"') }),
    store = only("false", NOT_STORED),
    conversation = refused(NOT_STORED),
    previous_response_id = refused(NOT_STORED),
    background = only("false"),
    truncation = only('"disabled"'),
    context_management = refused(),
  }
)

local MESSAGES = listed(
  [[model max_tokens system stop_sequences stream temperature top_p top_k tools tool_choice thinking
    cache_control metadata service_tier speed user_profile_id workspace_id nvext]],
  {
    messages = ending_with_the_user,
    output_config = object_of("format", { effort = only('"high"') }),
  }
)

local RULES = {
  ["/v1/chat/completions"] = COMPLETIONS,
  ["/v1/completions"] = COMPLETIONS,
  ["/v1/responses"] = RESPONSES,
  ["/v1/messages"] = MESSAGES,
}
-- These ask for nothing when they are empty, but the frontend refuses them.
local NULL_IF_EMPTY = { "stop", "tools", "functions" }
-- With one of these, the frontend cannot always move a request from a dead worker.
local HARD_TO_MOVE = {
  "n", "seed", "frequency_penalty", "presence_penalty", "tools", "response_format", "text", "output_config",
  "guided_json", "guided_regex", "guided_choice", "guided_grammar",
}

local function as_listed(members)
  local index = 0
  return function()
    index = index + 1
    if members[index] then return members[index][1], members[index][2] end
  end
end

local function refusal_of_body(handle, root, fields)
  local encoding = (handle:headers():get("content-encoding") or "identity"):lower()
  if encoding ~= "identity" then return "A compressed body is not supported. Send it without `Content-Encoding`." end
  if root and root.depth >= MAX_DEPTH then return "The body's JSON is nested more than 127 deep." end
  local notes = handle:streamInfo():dynamicMetadata():get("trimtab") or {}
  local was_parsed = notes.model ~= nil or handle:headers():get("x-model")
  if fields.model and fields.model:word() and not was_parsed then return "The body is not valid JSON." end
end

local function names_a_forbidden_model(handle, members)
  local allowed = (handle:streamInfo():dynamicMetadata():get("trimtab") or {}).models
  for name, value in as_listed(allowed and members or {}) do
    local model = name == "model" and (value:word() or ""):gsub("\\/", "/")
    if model and not allowed:find(" " .. model .. " ", 1, true) then return true end
  end
end

-- Three letters are one token to a mock worker.
local function token_of(client)
  local sum = 0
  for index = 1, #client do sum = (sum * 131 + client:byte(index)) % 17573 end
  return string.char(97 + sum % 26, 97 + math.floor(sum / 26) % 26, 97 + math.floor(sum / 676))
end

-- An edit that replaces nothing, so that there can be several.
local function added_member(root, member) return { root.last, root.last - 1, "," .. member } end

local function edits_of(handle, path, root, fields)
  local edits = {}
  for _, name in ipairs(RULES[path] == COMPLETIONS and NULL_IF_EMPTY or {}) do
    if fields[name] and fields[name]:is_empty() then edits[#edits + 1] = fields[name]:replaced("null") end
  end
  if fields.function_call then edits[#edits + 1] = fields.function_call:replaced("null") end
  local usual_length = handle:metadata():get("max_tokens")
  local length = path == "/v1/responses" and "max_output_tokens" or "max_tokens"
  local function states(name) return fields[name] and not fields[name]:is("null") end
  if usual_length and not (states(length) or states("max_completion_tokens")) then
    local stated = string.format("%d", usual_length)
    local added = added_member(root, '"' .. length .. '":' .. stated)
    edits[#edits + 1] = fields[length] and fields[length]:replaced(stated) or added
  end
  local is_plain_chat = path == "/v1/chat/completions" and not (fields.chat_template_args or fields.chat_template_kwargs)
  if is_plain_chat and handle:metadata():get("marks_clients") then
    local token = token_of(handle:headers():get("x-trimtab-client"))
    edits[#edits + 1] = added_member(root, '"chat_template_args":{"client_token":"' .. token .. '"}')
  end
  return edits
end

-- Each chunk then states the tokens so far, so that a stream which is abandoned is charged exactly.
local function with_running_usage(root, options)
  local asking = '"include_usage":true,"continuous_usage_stats":true'
  if not options then return added_member(root, '"stream_options":{' .. asking .. "}") end
  if not (options:is_object() or options:is("null")) then return nil end -- the frontend refuses it
  for name, value, key in options:members() do
    local is_ours = name == "include_usage" or name == "continuous_usage_stats"
    if not is_ours then asking = asking .. "," .. key:raw() .. ":" .. value:raw() end
  end
  return options:replaced("{" .. asking .. "}")
end

local function note_for_the_answer(handle, path, fields)
  local notes, options = handle:streamInfo():dynamicMetadata(), fields.stream_options
  if RULES[path] ~= COMPLETIONS then return end
  notes:set("trimtab", "is_completion", true)
  if handle:metadata():get("is_mock") then notes:set("trimtab", "is_mock", true) end
  local wants_running_usage = options and options:get("continuous_usage_stats")
  if wants_running_usage and wants_running_usage:is("true") then notes:set("trimtab", "shows_running_usage", true) end
  -- The frontend is told to end every stream with its usage, which a client that did not ask would trip over.
  local wants_usage = options and options:get("include_usage")
  if not (wants_usage and wants_usage:is("true")) then notes:set("trimtab", "hides_usage", true) end
  if fields.logprobs and (fields.logprobs:is("true") or fields.logprobs:number()) then
    notes:set("trimtab", "has_logprobs", true)
  end
end

-- Only before an answer has begun. The others are moved by the frontend, and one that kills workers must not go round.
local function run_again_if_its_worker_is_lost(handle, fields)
  if not handle:metadata():get("runs_again") then return end
  for _, name in ipairs(HARD_TO_MOVE) do
    local value = fields[name]
    if value and not (value:is("null") or value:is_empty() or value:is(name == "n" and "1" or "null")) then
      return handle:headers():replace("x-envoy-retry-on", "retriable-status-codes")
    end
  end
end

function envoy_on_request(handle)
  local path = handle:headers():get(":path"):match("^[^?]*")
  local body = RULES[path] and handle:body()
  if not body then return end
  local json = body:getBytes(0, body:length())
  local root, members, fields = Json.at(json, 1), {}, {}
  for name, value in root and root:members() or passes do
    members[#members + 1], fields[name] = { name, value }, value
  end
  local refusal = refusal_of_body(handle, root, fields)
  if not refusal then
    local name, advice = first_fault(as_listed(members), RULES[path], "", fields)
    refusal = name and "`" .. name:sub(1, 80):gsub("[^%w_.-]", "?") .. "` is not supported" .. (advice or "") .. "."
  end
  if refusal then return handle:respond({ [":status"] = "400" }, refusal) end
  if #members == 0 then return end
  if names_a_forbidden_model(handle, members) then
    return handle:respond({ [":status"] = "403" }, "This API key may not use the model that the body names.")
  end
  note_for_the_answer(handle, path, fields)
  run_again_if_its_worker_is_lost(handle, fields)
  local edits = edits_of(handle, path, root, fields)
  local is_stream, size = fields.stream and fields.stream:is("true"), size_of(handle, json, fields)
  if is_stream and RULES[path] == COMPLETIONS then edits[#edits + 1] = with_running_usage(root, fields.stream_options) end
  if #edits > 0 then handle:headers():replace("content-length", body:setBytes(Json.edited(json, edits))) end
  note_size(handle, size, is_stream)
  wait_for_admission(handle, size)
end
