#!/bin/sh
# Apptainer or, failing that, Singularity.
for program in apptainer singularity; do
    if command -v $program >/dev/null && said=$($program --version); then
        printf '{"present": true, "program": "%s", "version": "%s"}\n' $program "${said##* }"
        exit
    fi
done
echo '{"present": false, "program": null, "version": null}'
