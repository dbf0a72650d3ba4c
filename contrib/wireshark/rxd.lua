-- A Wireshark dissector for udpfab's native wire (docs/protocol.md), on any UDP
-- port. Encrypted packets show their headers; "rxdping decode --key-log" reads them.
--
-- Copy it and rxd_common.lua to the folder that Help > About > Folders calls
-- "Personal Lua Plugins", or run: tshark -X lua_script:rxd.lua -r FILE

local common = require("rxd_common")
local bits, has, fields, cursor = common.bits, common.has, common.fields, common.cursor
local guarded, describe, MALFORMED = common.guarded, common.describe, common.MALFORMED
local datatypes, atomicOps, statuses = common.datatypes, common.atomicOps, common.statuses

local rxd = Proto("rxd", "udpfab rxd")
local MAGIC, HEADER = 0xfa09, 24

local types = { [0] = "data", "hello", "retry", "welcome", "refuse", "reset", "tls" }
local streams = { [0] = "requests", "control", "message-body", "read-body" }
local kinds = { "message", "write", "read", "atomic", "fetch", "compare", "announce", "more", "abort",
  "reply", "grant", "credit", "blocked", "vouch" }
local LAST_OPERATION = 7
local refusals = { "another version", "the other wire", "by policy", "too many peers", "shutting down",
  "no such context", "needs a secret", "has no secret", "wrong secret", "needs a certificate",
  "has no certificate", "uses a secret", "unexpected peer" }
local services = { [0] = "none", "stream", "rpc" }
local closeCodes = { [0] = "clean", "reset", "retired", "draining", "no-listener", "full" }
local outcomes = { [0] = "ok", "failed", "panicked", "expired", "unknown method", "too large", "busy", "unreadable" }
local OPEN, STATUS = 1, 5 -- kinds of a call's frames

local f = fields(rxd, "rxd", {
  { "version", "uint8", "Version" },
  { "type", "uint8", "Type", base.DEC, types, 0x07 },
  { "sealed", "bool", "Encrypted", 8, nil, 0x08 },
  { "key_phase", "bool", "Key phase", 8, nil, 0x10 },
  { "path", "uint8", "Path", base.DEC, nil, 0xe0 },
  { "len", "uint16", "Length" },
  { "to", "uint8", "Receiving context" },
  { "from", "uint8", "Sending context" },
  { "session", "uint64", "Session", base.HEX },
  { "number", "uint64", "Packet number" },
  { "ack_wait", "uint8", "Ack may wait (log2 of us; 0: none)", base.DEC, nil, 0x0f },
  { "demand", "uint8", "Demand (1 + log2 of KiB; 0: none)", base.DEC, nil, 0xf0 },
  { "id", "uint64", "Id", base.HEX },
  { "refusal", "uint8", "Reason", base.DEC, refusals },
  { "cookie", "bytes", "Cookie" },
  { "ciphertext", "bytes", "Encrypted contents" },
  { "params.features", "uint64", "Features", base.HEX },
  { "params.lease", "uint64", "Lease (ms)" },
  { "params.endpoint", "uint64", "Endpoint", base.HEX },
  { "params.credit", "uint64", "Credit" },
  { "params.window", "uint64", "Window (bytes)" },
  { "params.max_mtu", "uint64", "Largest packet" },
  { "params.query", "uint64", "Queried session", base.HEX },
  { "params.rail", "ipv6", "Rail address" },
  { "params.rail_port", "uint16", "Rail port" },
  { "params.paths", "uint8", "Paths wanted" },
  { "params.port", "uint16", "Port before any NAT" },
  { "params.service", "uint8", "Service", base.DEC, services },
  { "params.private", "bool", "Private session", 8, nil, 0x01 },
  { "params.engines", "uint8", "Engines" },
  { "params.parent", "uint64", "Parent session", base.HEX },
  { "unseen", "uint64", "Has none of the streams from" },
  { "stream", "uint64", "Stream" },
  { "from_opener", "bool", "Opened by the sender" },
  { "segment", "none", "Segment" },
  { "segment.fin", "bool", "End of the stream", 8, nil, 0x01 },
  { "segment.resend", "bool", "Resend", 8, nil, 0x04 },
  { "segment.offset", "uint64", "Offset" },
  { "segment.len", "uint16", "Length" },
  { "status", "none", "Stream status" },
  { "status.blocked", "bool", "Waits for the reader", 8, nil, 0x02 },
  { "status.limit", "uint64", "Limit (if closed: bytes received)" },
  { "status.label", "uint64", "Label" },
  { "status.closed", "uint8", "Closed", base.DEC, closeCodes },
  { "status.size", "uint64", "Bytes sent in all" },
  { "status.waited", "double", "The peer has waited for this since it was blocked (s)" },
  { "call.method", "string", "Method" },
  { "call.timeout", "uint64", "Timeout (ns)" },
  { "call.outcome", "uint8", "Outcome", base.DEC, outcomes },
  { "call.code", "uint64", "Code" },
  { "call.text", "string", "Text" },
  { "call.time", "double", "Time since the request (s)" },
  { "padding", "none", "Padding" },
  { "ping", "none", "Ping" },
  { "challenge", "uint64", "Challenge", base.HEX },
  { "response", "uint64", "Response", base.HEX },
  { "goodbye", "uint64", "Goodbye, having taken requests up to" },
  { "defer.packets", "uint8", "Ack may wait for (packets)" },
  { "defer.wait", "uint16", "Ack may wait for (us)" },
  { "detour", "uint8", "Detour (8 times its kind, plus its path)" },
  { "ack", "none", "Ack" },
  { "ack.hold", "uint64", "Held for (us)" },
  { "ack.window", "uint64", "Window (KiB)" },
  { "ack.marked", "uint64", "Packets marked by ECN" },
  { "ack.last", "uint64", "Last of range" },
  { "ack.first", "uint64", "First of range" },
  { "chunk", "none", "Chunk" },
  { "chunk.stream", "uint8", "Stream", base.DEC, streams, 0x03 },
  { "chunk.resend", "bool", "Resend", 8, nil, 0x04 },
  { "chunk.offset", "uint64", "Offset" },
  { "chunk.id", "uint64", "Body id" },
  { "chunk.skip", "uint16", "Bytes before the first record" },
  { "chunk.len", "uint16", "Length" },
  { "record", "none", "Record" },
  { "record.kind", "uint8", "Kind", base.DEC, kinds, 0x0f },
  { "record.confirm", "bool", "Confirm delivery", 8, nil, 0x40 },
  { "record.tight", "bool", "Tight", 8, nil, 0x80 },
  { "record.unordered", "bool", "Unordered", 8, nil, 0x80 },
  { "record.offset", "uint64", "Offset in the lane" },
  { "record.tag", "uint64", "Tag", base.HEX },
  { "record.data", "uint64", "Completion data", base.HEX },
  { "record.len", "uint64", "Length" },
  { "record.limit", "uint64", "Credit limit" },
  { "record.id", "uint64", "Operation id" },
  { "record.status", "uint8", "Status", base.DEC, statuses },
  { "record.datatype", "uint8", "Datatype", base.DEC, datatypes },
  { "record.op", "uint8", "Atomic operation", base.DEC, atomicOps },
  { "record.payload_len", "uint64", "Payload length" },
  { "span.key", "uint64", "Key", base.HEX },
  { "span.offset", "uint64", "Region offset" },
  { "span.len", "uint64", "Span length" },
  { "payload", "bytes", "Payload" },
})
local malformed = ProtoExpert.new("rxd.malformed", "Malformed packet", expert.group.MALFORMED, expert.severity.ERROR)
local resent = ProtoExpert.new("rxd.resend", "Resend", expert.group.SEQUENCE, expert.severity.NOTE)
rxd.experts = { malformed, resent }

local function params(c, tree, version)
  local features = c:int(tree, f["params.features"])
  for _, name in ipairs({ "lease", "credit", "window", "max_mtu" }) do c:int(tree, f["params." .. name]) end
  c:fixed(tree, f["params.query"], 8)
  for _ = 1, c:take(1):uint() do
    tree:add(f["params.rail"], c:take(16))
    c:fixed(tree, f["params.rail_port"], 2)
  end
  if version > 1 or has(features:lower(), 8) then c:fixed(tree, f["params.endpoint"], 8) end
  if version > 1 or has(features:lower(), 2) then
    c:fixed(tree, f["params.paths"], 1)
    c:fixed(tree, f["params.port"], 2)
  end
  if version > 1 then
    for _, name in ipairs({ "service", "private", "engines" }) do c:fixed(tree, f["params." .. name], 1) end
    c:fixed(tree, f["params.parent"], 8)
  end
end

local function ack(c, tree, words)
  local last, range = c:varint()
  words[#words + 1] = "ack=" .. tostring(last)
  for _, name in ipairs({ "hold", "window", "marked" }) do c:int(tree, f["ack." .. name]) end
  local count = c:take(1):uint()
  for i = 1, count do
    local more, at = c:varint()
    if more > last then error(MALFORMED) end
    tree:add(f["ack.last"], range, last)
    tree:add(f["ack.first"], at, last - more)
    if i < count then
      local gap
      gap, range = c:varint()
      last = last - more - gap - 2
    end
  end
end

local function spans(c, tree)
  for _ = 1, c:take(1):uint() do
    c:fixed(tree, f["span.key"], 8)
    c:fixed(tree, f["span.offset"], 8)
    c:int(tree, f["span.len"])
  end
end

-- record reads one record, and returns its kind.
local function record(c, parent, offset)
  local start, first = c.at, c:take(1)
  local kind, tree = kinds[bits(first:uint(), 1, 16)], parent:add(f.record, first)
  if not kind then error(MALFORMED) end
  tree:append_text(": " .. kind)
  tree:add(f["record.kind"], first)
  tree:add(f["record.offset"], first, offset):set_generated()
  if kind == "message" then tree:add(f["record.confirm"], first) end
  if bits(first:uint(), 1, 16) <= LAST_OPERATION then tree:add(f["record.unordered"], first) end
  if has(first:uint(), 0x10) then c:fixed(tree, f["record.tag"], 8) end
  if has(first:uint(), 0x20) then c:fixed(tree, f["record.data"], 8) end
  local payload = UInt64(0)
  if kind == "message" then
    payload = c:int(tree, f["record.len"])
  elseif kind == "announce" then
    c:int(tree, f["record.len"])
  elseif kind == "credit" then
    tree:add(f["record.tight"], first)
    c:int(tree, f["record.limit"])
  elseif kind == "read" then
    spans(c, tree)
  elseif kind == "abort" or kind == "grant" or kind == "vouch" then
    c:int(tree, f["record.id"])
    if kind == "grant" then c:int(tree, f["record.len"]) end
  elseif kind ~= "blocked" then
    if kind == "reply" then
      c:int(tree, f["record.id"])
      c:fixed(tree, f["record.status"], 1)
    elseif kind == "write" then
      spans(c, tree)
    elseif kind ~= "more" then
      c:fixed(tree, f["record.datatype"], 1)
      c:fixed(tree, f["record.op"], 1)
      spans(c, tree)
    end
    payload = c:int(tree, f["record.payload_len"])
  end
  c:payload(tree, f.payload, payload:tonumber())
  tree:set_len(c.at - start)
  return kind
end

local function chunk(c, tree, first, words)
  local stream, resend = bits(first:uint(), 1, 4), has(first:uint(), 4)
  tree:append_text(": " .. streams[stream])
  tree:add(f["chunk.stream"], first)
  tree:add(f["chunk.resend"], first)
  if resend then
    tree:add_proto_expert_info(resent)
    words[#words + 1] = "RESEND"
  end
  local offset, skip = c:int(tree, f["chunk.offset"]), nil
  if stream >= 2 then c:int(tree, f["chunk.id"]) else skip = c:fixed(tree, f["chunk.skip"], 2) end
  local len = c:fixed(tree, f["chunk.len"], 2)
  local start, data, kind = c.at, cursor(c.tvb, c.at, math.min(c.at + len, c.stop)), nil
  data:payload(tree, f.payload, skip or len)
  while data:left() > 0 do
    local this = record(data, tree, offset + (data.at - start))
    kind = kind or this
  end
  words[#words + 1] = kind or streams[stream]
  c:take(len)
end

-- Wireshark reads a file in order once, and then in any order. So halves has what is known of each
-- direction of a stream during the first pass, and notes has what that meant for each frame.
local halves, notes, packet
function rxd.init() halves, notes = {}, {} end

-- streamOf adds a frame's stream. It returns the half of the frame's sender, that of its
-- receiver, the frame's note, and whether the sender has opened the stream.
local function streamOf(c, tree, words)
  local id, range = c:varint()
  local number, fromOpener = id:rshift(1), id:lower() % 2 == 0
  tree:add(f.stream, range, number)
  tree:add(f.from_opener, range, fromOpener)
  words[#words + 1] = "stream=" .. tostring(number)
  local src, dst = tostring(packet.src) .. ":" .. packet.src_port, tostring(packet.dst) .. ":" .. packet.dst_port
  local key, place = (fromOpener and src .. ">" .. dst or dst .. ">" .. src) .. "#" .. tostring(number), packet.number .. ":" .. c.at
  halves[key], notes[place] = halves[key] or { [true] = {}, [false] = {} }, notes[place] or {}
  local pair = packet.visited and { [true] = {}, [false] = {} } or halves[key]
  return pair[fromOpener], pair[not fromOpener], notes[place], fromOpener
end

local function text(c) return c:take((c:varint():tonumber())) end

-- request reads a call's open frame, and throws if the bytes are something else.
local function request(c, tree, reply)
  if c:take(1):uint() ~= OPEN or c:varint():tonumber() < 3 or c:take(1):uint() > 1 then error(MALFORMED) end
  local timeout, range = c:varint()
  local method = text(c)
  tree:add(f["call.timeout"], range, timeout)
  tree:add(f["call.method"], method)
  reply.method, reply.asked, reply.next = method:string(), packet.rel_ts, 0
  return method:string()
end

-- answer reads a server's frames, of which the first starts at the cursor.
local function answer(c, tree, half, note, words)
  while c:left() > 0 do
    local start, kind, size = c.at, c:take(1):uint(), c:varint():tonumber()
    half.next = half.next and half.next + c.at - start + size
    if kind == STATUS then
      tree:add(f["call.method"], note.method):set_generated()
      tree:add(f["call.time"], note.time):set_generated()
      words[#words + 1] = outcomes[c:fixed(tree, f["call.outcome"], 1)]
      c:int(tree, f["call.code"])
      tree:add(f["call.text"], text(c))
      return
    end
    c:take(size)
  end
end

local function segment(c, tree, first, words)
  tree:add(f["segment.fin"], first)
  tree:add(f["segment.resend"], first)
  if has(first:uint(), 4) then
    tree:add_proto_expert_info(resent)
    words[#words + 1] = "RESEND"
  end
  local offset = c:int(tree, f["segment.offset"]):tonumber()
  local ours, theirs, note, fromOpener = streamOf(c, tree, words)
  local len = c:fixed(tree, f["segment.len"], 2)
  local data = cursor(c.tvb, c.at, math.min(c.at + len, c.stop))
  if ours.next and ours.next >= offset and ours.next < offset + len then
    note.skip, note.method, note.time = ours.next - offset, ours.method, packet.rel_ts - ours.asked
  end
  note.isConnection = note.isConnection or theirs.label
  -- A call's frame may go on in the next segment, so running out of bytes is no fault here.
  if note.skip then
    data.at = data.at + note.skip
    pcall(answer, data, tree, ours, note, words)
  elseif fromOpener and offset == 0 and not note.isConnection then
    local isCall, method = pcall(request, data, tree, theirs)
    if isCall then words[#words + 1] = method end
  end
  cursor(c.tvb, c.at, data.stop):payload(tree, f.payload, len)
  c:take(len)
end

local function status(c, tree, first, words)
  local ours, theirs, note = streamOf(c, tree, words)
  tree:add(f["status.blocked"], first)
  local limit = c:int(tree, f["status.limit"])
  if theirs.blocked and limit ~= ours.limit then note.waited, theirs.blocked = packet.rel_ts - theirs.blocked, nil end
  ours.limit = limit
  if note.waited then tree:add(f["status.waited"], note.waited):set_generated() end
  if has(first:uint(), 2) then ours.blocked, words[#words + 1] = packet.rel_ts, "blocked" end
  if has(first:uint(), 4) then ours.label = c:int(tree, f["status.label"]) end
  if has(first:uint(), 1) then
    words[#words + 1] = closeCodes[c:fixed(tree, f["status.closed"], 1)]
    c:int(tree, f["status.size"])
  end
end

local function frames(c, tree, words)
  while c:left() > 0 do
    local start, first = c.at, c:take(1)
    local t, item = first:uint(), nil
    if t == 0 then
      c.at, item = c.stop, tree:add(f.padding, first)
    elseif t == 1 then
      tree:add(f.ping, first)
      words[#words + 1] = "ping"
    elseif t == 2 then
      item = tree:add(f.ack, first)
      ack(c, item, words)
    elseif t == 3 or t == 4 then
      c:fixed(tree, t == 3 and f.challenge or f.response, 8)
    elseif t == 5 then
      c:int(tree, f.goodbye)
      words[#words + 1] = "goodbye"
    elseif t == 6 then
      c:fixed(tree, f["defer.packets"], 1)
      c:fixed(tree, f["defer.wait"], 2)
      words[#words + 1] = "defer"
    elseif t == 7 then
      c:fixed(tree, f.detour, 1)
      words[#words + 1] = "detour"
    elseif t == 8 then
      c:int(tree, f.unseen)
    elseif bits(t, 8, 32) == 3 and not has(t, 2) then
      item = tree:add(f.segment, first)
      segment(c, item, first, words)
    elseif bits(t, 8, 32) == 4 then
      item = tree:add(f.status, first)
      status(c, item, first, words)
    elseif bits(t, 8, 32) == 2 then
      item = tree:add(f.chunk, first)
      chunk(c, item, first, words)
    else
      error(MALFORMED)
    end
    if item then item:set_len(c.at - start) end
  end
end

local function nativePacket(c, tree, words)
  c:take(2)
  local version, flags = c:fixed(tree, f.version, 1), c:take(1)
  for _, name in ipairs({ "type", "sealed", "key_phase", "path" }) do tree:add(f[name], flags) end
  local kind, sealed = types[bits(flags:uint(), 1, 8)], has(flags:uint(), 8)
  c:fixed(tree, f.len, 2)
  c:fixed(tree, f.to, 1)
  c:fixed(tree, f.from, 1)
  c:fixed(tree, f.session, 8)
  if version < 1 or version > 2 or not kind then error(MALFORMED) end
  words[1] = kind
  if kind == "data" then
    local number, pace = c:take(7), c:take(1)
    words[2] = "#" .. tostring(number:le_uint64())
    tree:add_le(f.number, number)
    tree:add(f.ack_wait, pace)
    tree:add(f.demand, pace)
  elseif kind == "refuse" then
    words[2] = refusals[c:fixed(tree, f.refusal, 1)]
    c:take(7)
  else
    c:fixed(tree, f.id, 8)
  end
  if kind == "hello" or kind == "retry" then tree:add(f.cookie, c:take(24)) end
  if kind == "hello" then
    local len = c:take(2):le_uint()
    c = cursor(c.tvb, c.at, math.min(c.at + len, c.stop))
  end
  if sealed then
    words[#words + 1] = "encrypted"
    c:payload(tree, f.ciphertext, c:left())
  elseif kind == "data" then
    frames(c, tree, words)
  elseif kind == "hello" or kind == "welcome" then
    params(c, tree, version)
  end
end

function rxd.dissector(tvb, pinfo, root)
  local at, packets, words = 0, 0, {}
  packet = pinfo
  while tvb:len() - at >= HEADER and tvb(at, 2):uint() == MAGIC do
    local len = math.max(tvb(at + 4, 2):le_uint(), HEADER)
    local c = cursor(tvb, at, at + len)
    local tree = root:add(rxd, tvb(at, c:left()))
    local cut = c:left() < len and at + len <= tvb:reported_len()
    guarded(tree, malformed, cut, nativePacket, c, tree, packets == 0 and words or {})
    at, packets = at + len, packets + 1
  end
  if packets > 0 then describe(pinfo, "RXD", words, packets) end
  return math.min(at, tvb:len())
end

rxd:register_heuristic("udp", function(tvb, pinfo, root)
  if tvb:len() < HEADER or tvb(0, 2):uint() ~= MAGIC then return false end
  local len, total = tvb(4, 2):le_uint(), tvb:reported_len()
  if len < HEADER or len > total or len < total and len + 2 <= tvb:len() and tvb(len, 2):uint() ~= MAGIC then
    return false
  end
  rxd.dissector(tvb, pinfo, root)
  return true
end)

-- On a port that belongs to another protocol, choose it with Decode As.
DissectorTable.get("udp.port"):add_for_decode_as(rxd)
