-- A Wireshark dissector for libfabric's "udp;ofi_rxd" provider
-- (docs/libfabric-wire.md), on any UDP port.
--
-- Copy it and rxd_common.lua to the folder that Help > About > Folders calls
-- "Personal Lua Plugins", or run: tshark -X lua_script:firxd.lua -r FILE

local common = require("rxd_common")
local bits, has, fields, cursor = common.bits, common.has, common.fields, common.cursor
local guarded, describe, MALFORMED = common.guarded, common.describe, common.MALFORMED
local datatypes, atomicOps, statuses = common.datatypes, common.atomicOps, common.statuses

local firxd = Proto("firxd", "libfabric rxd")
local BASE, MAX_PACKET, WINDOW = 16, 1472, 128
local TAGGED, READ, RTS, CTS, ACK, DATA = 1, 2, 9, 10, 11, 12

local fiTypes = { [0] = "msg", "tagged", "read_req", [4] = "write", [6] = "atomic", [7] = "atomic_fetch",
  [8] = "atomic_compare", [9] = "rts", [10] = "cts", [11] = "ack", [12] = "data", [13] = "data_read" }

local g = fields(firxd, "firxd", {
  { "version", "uint8", "Version" },
  { "type", "uint8", "Type", base.DEC, fiTypes },
  { "flags", "uint16", "Flags", base.HEX },
  { "inline", "bool", "Inline", 16, nil, 0x20 },
  { "peer", "uint32", "Sender's id at the receiver" },
  { "seq", "uint64", "Sequence number" },
  { "rts_addr", "uint64", "Id from the RTS" },
  { "cts_addr", "uint64", "Id from the CTS" },
  { "source.port", "uint16", "Source port" },
  { "source.ipv4", "ipv4", "Source address" },
  { "source.ipv6", "ipv6", "Source address" },
  { "window", "uint16", "Window (packets)" },
  { "report.state", "uint8", "State", base.DEC, { [0] = "ready", "busy", "refused", "closed", "unknown session" } },
  { "report.status", "uint8", "Reason for a refusal", base.DEC, statuses },
  { "report.echo", "uint64", "Probe answered" },
  { "report.held", "bytes", "Packets held out of order (bitmap)" },
  { "tx_id", "uint32", "Transfer id" },
  { "seg_no", "uint64", "Segment" },
  { "tag", "uint64", "Tag", base.HEX },
  { "data", "uint64", "Completion data", base.HEX },
  { "size", "uint64", "Transfer size" },
  { "num_segs", "uint64", "Segments" },
  { "span.offset", "uint64", "Address or offset" },
  { "span.len", "uint64", "Span length" },
  { "span.key", "uint64", "Key", base.HEX },
  { "datatype", "uint32", "Datatype", base.DEC, datatypes },
  { "op", "uint32", "Atomic operation", base.DEC, atomicOps },
  { "payload", "bytes", "Payload" },
})
local fiMalformed = ProtoExpert.new("firxd.malformed", "Malformed packet", expert.group.MALFORMED, expert.severity.ERROR)
firxd.experts = { fiMalformed }

-- A probe is a data packet with a number that no session reaches. It asks for an ack.
local function isProbe(tvb, at)
  return tvb(at + 1, 1):uint() == DATA and tvb(at + 8, 8):le_uint64() == UInt64(0, 0x80000000)
end

local function operation(c, tree, t, flags)
  tree:add_le(g.flags, flags)
  tree:add_le(g.inline, flags)
  if has(flags:le_uint(), 0x10) then c:fixed(tree, g.tag, 8) end
  if has(flags:le_uint(), 0x01) then c:fixed(tree, g.data, 8) end
  local targets = 1
  if not has(flags:le_uint(), 0x20) then
    c:fixed(tree, g.size, 8)
    c:fixed(tree, g.num_segs, 8)
    c:fixed(tree, g.tx_id, 4)
    targets = c:take(4):le_uint() % 256
  end
  for _ = 1, t >= READ and targets or 0 do
    for _, name in ipairs({ "offset", "len", "key" }) do c:fixed(tree, g["span." .. name], 8) end
  end
  if t >= 6 then
    c:fixed(tree, g.datatype, 4)
    c:fixed(tree, g.op, 4)
  end
end

-- fabricPacket leaves out the fields that libfabric does not initialise.
local function fabricPacket(c, tree, words)
  c:fixed(tree, g.version, 1)
  local t, flags = c:fixed(tree, g.type, 1), c:take(2)
  words[1] = fiTypes[t] or error(MALFORMED)
  if t == RTS or t == CTS then
    c:take(12)
    c:fixed(tree, g.rts_addr, 8)
    if t == CTS then return c:fixed(tree, g.cts_addr, 8) end
    local family = c:take(2):le_uint()
    tree:add(g["source.port"], c:take(2))
    local ipv4 = c:take(4)
    return family == 2 and tree:add(g["source.ipv4"], ipv4) or tree:add(g["source.ipv6"], c:take(16))
  end
  c:fixed(tree, g.peer, 4)
  words[2] = (t == ACK and "next=" or "#") .. tostring(c:fixed(tree, g.seq, 8))
  if isProbe(c.tvb, c.at - BASE) then words[1], words[2] = "probe", nil end
  if t == ACK then
    c:take(4)
    words[3] = "window=" .. c:fixed(tree, g.window, 2)
    c:take(10)
    if c:left() == 0 then return end
    -- Between two udpfab endpoints, an ack may end with a report of its sender's state.
    c:fixed(tree, g["report.state"], 1)
    c:fixed(tree, g["report.status"], 1)
    c:take(6)
    c:fixed(tree, g["report.echo"], 8)
    return c:payload(tree, g["report.held"], c:left())
  elseif t >= DATA then
    c:fixed(tree, g.tx_id, 4)
    c:take(4)
    c:fixed(tree, g.seg_no, 8)
  else
    operation(c, tree, t, flags)
  end
  c:payload(tree, g.payload, c:left())
end

local function isID(range) return range(0, 4):uint() ~= 0 and range(4, 4):uint() == 0 end

-- plausible reports whether a packet of len bytes could start at an offset.
-- The format has no magic number, so this checks every rule that real packets obey.
local function plausible(tvb, at, len)
  if tvb:len() - at < BASE or tvb(at, 1):uint() ~= 2 then return false end
  local t, flags, kept = tvb(at + 1, 1):uint(), tvb(at + 2, 2):le_uint(), tvb:len() - at
  if t == RTS then
    local family = kept >= 26 and tvb(at + 24, 2):le_uint() or 2
    return len >= 88 and (family == 2 or family == 10)
  elseif t == CTS then
    return len >= 32 and (kept < 32 or isID(tvb(at + 16, 8)) and isID(tvb(at + 24, 8)))
  elseif not fiTypes[t] or tvb(at + 4, 4):uint() == 0 or tvb(at + 14, 2):uint() ~= 0 and not isProbe(tvb, at) then
    return false
  elseif t >= ACK then
    return len >= 32 and (t == ACK or flags < 0x80)
  elseif flags >= 0x80 or (t == TAGGED) ~= has(flags, 0x10) then
    return false
  end
  local sar = BASE + 8 * bits(flags, 0x10, 2) + 8 * bits(flags, 0x01, 2)
  if has(flags, 0x20) then return t ~= READ and len >= sar + (t >= READ and 24 or 0) end
  if len < sar + 24 or kept < sar + 24 then return len >= sar + 24 end
  local size, segments = tvb(at + sar, 8):le_uint64():tonumber(), tvb(at + sar + 8, 8):le_uint64():tonumber()
  return t >= 6 and size <= MAX_PACKET or t < 6 and math.abs(segments - size / 1440) < 2.1
end

-- isTrain reports whether headers that continue the first are found every size bytes.
local function isTrain(tvb, size)
  local function numbered(at)
    local t = tvb(at + 1, 1):uint()
    return (t < RTS or t > ACK) and not isProbe(tvb, at)
  end
  for at = size, tvb:len() - BASE, size do
    local step = tvb(at + 8, 8):le_uint64():tonumber() - tvb(at - size + 8, 8):le_uint64():tonumber()
    local len = math.min(size, tvb:reported_len() - at)
    if not plausible(tvb, at, len) or tvb(at + 4, 4):uint() ~= tvb(4, 4):uint() then return false end
    if numbered(at - size) and numbered(at) and math.abs(step) > WINDOW then return false end
  end
  return size + BASE <= tvb:len() and plausible(tvb, 0, size)
end

-- packetSize returns the size of the packets in a train, which no field gives.
local function packetSize(tvb)
  local head, peer = tvb:raw(0, math.min(tvb:len(), MAX_PACKET + 8)), tvb:raw(4, 4)
  local at = head:find(peer, BASE + 5, true)
  while at and not isTrain(tvb, at - 5) do at = head:find(peer, at + 1, true) end
  return at and at - 5 or math.min(tvb:reported_len(), MAX_PACKET)
end

function firxd.dissector(tvb, pinfo, root)
  if tvb:len() < BASE then return 0 end
  local size, packets, words = packetSize(tvb), 0, {}
  for at = 0, tvb:len() - BASE, size do
    local c = cursor(tvb, at, at + size)
    local tree = root:add(firxd, tvb(at, c:left()))
    local cut = c:left() < math.min(size, tvb:reported_len() - at)
    guarded(tree, fiMalformed, cut, fabricPacket, c, tree, packets == 0 and words or {})
    packets = packets + 1
  end
  describe(pinfo, "FI_RXD", words, packets)
  return tvb:len()
end

firxd:register_heuristic("udp", function(tvb, pinfo, root)
  if tvb:len() < BASE or tvb(0, 1):uint() ~= 2 or not plausible(tvb, 0, packetSize(tvb)) then return false end
  firxd.dissector(tvb, pinfo, root)
  return true
end)

-- On a port that belongs to another protocol, choose it with Decode As.
DissectorTable.get("udp.port"):add_for_decode_as(firxd)
