#!/bin/bash
lamps=$(python3 -c 'from urllib.request import urlopen; print(int(urlopen("http://stock:8000/").read()))')
echo "There are $lamps lamps."
if [[ $lamps == 12 ]]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
