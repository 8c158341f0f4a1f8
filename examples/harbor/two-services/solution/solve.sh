#!/bin/bash
python3 - <<'PYTHON'
from urllib.request import Request, urlopen

lamps = int(urlopen("http://stock:8000/").read())
urlopen(Request("http://stock:8000/", str(lamps + 5).encode(), method="PUT"))
PYTHON
