-- Server-sent events, which the network cuts anywhere.

local function is_stream(headers) return (headers:get("content-type") or ""):find("text/event-stream", 1, true) end

-- The events that are complete, and the beginning of the next.
local function whole_events(text)
  local at = #text
  while at > 1 and not (text:byte(at) == 10 and text:byte(at - 1) == 10) do at = at - 1 end
  if at <= 1 then return "", text end
  return text:sub(1, at), text:sub(at + 1)
end
