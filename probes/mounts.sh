#!/bin/sh
# File systems by their mount points, from the kernel's list alone, so a dead server does not hang this.
exec awk '
function text(s) { gsub(/[\\"]/, "\\\\&", s); gsub(/[\001-\037]/, " ", s); return "\"" s "\"" }
$2 !~ /^\/(proc|sys|dev|run|cvmfs|snap|var\/lib\/(nfs|docker|containers))(\/|$)/ && $3 != "autofs" {
    gsub(/\\040/, " ", $1); gsub(/\\040/, " ", $2)
    access = $4 ~ /^ro(,|$)/ ? "false" : "true"
    found[$2] = sprintf("{\"type\": %s, \"source\": %s, \"writable\": %s}", text($3), text($1), access)
}
END {
    printf "{"
    for (path in found) printf "%s%s: %s", n++ ? ", " : "", text(path), found[path]
    print "}"
}' /proc/self/mounts
