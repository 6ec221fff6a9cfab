#!/bin/sh
# The model, its flags, and the x86-64 level that they amount to. `cores` counts hardware threads, as schedulers do.
exec awk -F '[ \t]*: ' '
function text(s) { gsub(/[\\"]/, "\\\\&", s); gsub(/[\001-\037]/, " ", s); return "\"" s "\"" }
function has(names,  each, n) {
    for (n = split(names, each, " "); n; n--) if (!index(" " flags " ", " " each[n] " ")) return 0
    return 1
}
$1 == "processor" { cores++ }
$1 == "vendor_id" { vendor = $2 }
$1 == "model name" { model = $2; sub(/ +$/, "", model) }
$1 == "flags" { flags = $2 }
$1 == "physical id" { socket = $2; if (!(socket in seen)) { seen[socket]; sockets++ } }
$1 == "core id" && !((socket, $2) in seen) { seen[socket, $2]; physical++ }
END {
    level = has("lm cmov cx8 fpu fxsr mmx syscall sse2")
    if (level == 1) level += has("cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3")
    if (level == 2) level += has("avx avx2 bmi1 bmi2 f16c fma abm movbe xsave")
    if (level == 3) level += has("avx512f avx512bw avx512cd avx512dq avx512vl")
    n = split(flags, each, " ")
    for (at = 1; at <= n; at++) list = list (at > 1 ? ", " : "") text(each[at])
    printf "{\"vendor\": %s, \"model\": %s, \"level\": %d, ", text(vendor), text(model), level
    printf "\"cores\": %d, \"physical_cores\": %d, ", cores, physical ? physical : cores
    printf "\"sockets\": %d, \"flags\": [%s]}\n", sockets ? sockets : 1, list
}' /proc/cpuinfo
