-- After the key is checked: applies the client's terms, which the routes carry as the virtual host's metadata.

local CLASS = "x-dynamo-meta-policy-class"

function envoy_on_request(handle)
  local headers = handle:headers()
  local client = headers:get("x-trimtab-client")
  if not client then return end
  local all = handle:virtualHost():metadata()
  local terms = all:get(client) or all:get("*")
  local notes = handle:streamInfo():dynamicMetadata()
  -- A time and not a flag, so that the block ends even while the controller is down.
  local wait_s = (terms.blocked_until_s or 0) - handle:timestamp() / 1000
  if wait_s > 0 and headers:get(":method") == "POST" then
    local answer = { [":status"] = "429", ["retry-after"] = string.format("%d", math.ceil(wait_s)) }
    notes:set("trimtab", "excess", "used up its tokens for the minute")
    return handle:respond(answer, "")
  end
  if not headers:get(CLASS) then headers:add(CLASS, terms.class) end
  notes:set("trimtab", "excess", "sent too many requests")
  notes:set("trimtab", "cost", terms.cost)
  notes:set("trimtab", "retry_s", terms.retry_s)
end
