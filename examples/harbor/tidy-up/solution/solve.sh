#!/bin/bash
set -e
awk -F, 'NR > 1 { total += $2 } END { print total }' /tmp/orders.csv >/app/total.txt
rm /tmp/orders.csv
