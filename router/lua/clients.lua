-- After the key is checked: applies the client's terms, which the routes carry as the virtual host's metadata.

local CLASS = "x-dynamo-meta-policy-class"

-- Gives the answer's headers and body, if the request goes no further. `terms.models` has a space around each name.
local function answer_within_its_models(headers, notes, terms)
  local path = headers:get(":path"):match("^[^?]*")
  if path == "/v1/models" then return { [":status"] = "200", ["content-type"] = "application/json" }, terms.listing end
  local model = path:match("^/v1/models/(.+)") or headers:get("x-model") or (notes:get("trimtab") or {}).model
  if type(model) == "string" and not terms.models:find(" " .. model .. " ", 1, true) then
    return { [":status"] = "403" }, "This API key may not use that model. /v1/models lists those that it may."
  end
  notes:set("trimtab", "models", terms.models) -- since the body may name another model than `x-model` does
end

function envoy_on_request(handle)
  local headers = handle:headers()
  local client = headers:get("x-trimtab-client")
  if not client then return end
  local all = handle:virtualHost():metadata()
  local terms = all:get(client) or all:get("*")
  local notes = handle:streamInfo():dynamicMetadata()
  if terms.models then
    local answer, body = answer_within_its_models(headers, notes, terms)
    if answer then return handle:respond(answer, body) end
  end
  if terms.limits then notes:set("trimtab", "limits", terms.limits) end
  if not headers:get(CLASS) then headers:add(CLASS, terms.class) end
  notes:set("trimtab", "excess", "sent too many requests")
  notes:set("trimtab", "cost", terms.cost)
  notes:set("trimtab", "retry_s", terms.retry_s)
end
