#!/bin/sh
# The operating system.
# shellcheck disable=SC1091
. /etc/os-release
exec awk '
function text(s) { gsub(/[\\"]/, "\\\\&", s); gsub(/[\001-\037]/, " ", s); return "\"" s "\"" }
BEGIN { printf "{\"id\": %s, \"version\": %s, \"name\": %s}\n", text(ARGV[1]), text(ARGV[2]), text(ARGV[3]) }
' "$ID" "${VERSION_ID-}" "${PRETTY_NAME-}"
