#!/bin/bash
# The argument is for a run outside Harbor.
reward=0
[[ $(cat counts.txt) != $'apple 1\nfig 1\npear 2' ]] || reward=1
echo $reward >"${1:-/logs/verifier}/reward.txt"
