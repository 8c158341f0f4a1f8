#!/bin/bash
fail() {
  echo "$1"
  echo 0 >/logs/verifier/reward.txt
  exit
}
[[ $(cat /app/total.txt) == 42 ]] || fail "The total is wrong."
[[ $(stat -c %U /app/total.txt) == clerk ]] || fail "The total was not written by the clerk."
[[ -e /tmp/orders.csv ]] && fail "The orders are still in /tmp."
echo 1 >/logs/verifier/reward.txt
