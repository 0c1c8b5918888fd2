-- Before the key is checked: takes away what only the gateway may say.

local OURS = { "^x%-trimtab%-", "^x%-dynamo%-meta%-", "^x%-dynamo%-request%-" }
local CLASS = "x-dynamo-meta-policy-class"

function envoy_on_request(handle)
  local headers, found = handle:headers(), {}
  local is_batch = headers:get(CLASS) == "batch" -- anyone may go last
  for name in pairs(headers) do
    for _, pattern in ipairs(OURS) do
      if name:find(pattern) then found[#found + 1] = name end
    end
  end
  for _, name in ipairs(found) do headers:remove(name) end
  if is_batch then headers:add(CLASS, "batch") end
  -- Envoy's key filter knows the scheme in one spelling only.
  local key = (headers:get("authorization") or ""):match("^[Bb][Ee][Aa][Rr][Ee][Rr]%s+(.*)")
  if key then headers:replace("authorization", "Bearer " .. key) end
end
