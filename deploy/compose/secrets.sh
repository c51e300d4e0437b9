#!/bin/sh
# Adds each secret that docker-compose.yml names and .env lacks. What .env already sets is kept.
set -eu
umask 077
touch .env
for name in $(grep -oE '[$][{][A-Z_]+_(PASSWORD|SECRET)' docker-compose.yml | cut -c3- | sort -u); do
    grep -qE "$name *= *[^[:space:]]" .env ||
        printf '\n%s=%s' "$name" "$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')" >> .env
done
[ -z "$(tail -c1 .env)" ] || echo >> .env
