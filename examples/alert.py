import json
import os
import sys
import urllib.request

event = json.load(sys.stdin)
if event["event"] in ("gave_up", "stalled", "waiting", "straggler", "upload_failed", "finished"):
    body = json.dumps({"text": f"{event['event']}: {event['message']}"}).encode()
    headers = {"Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(os.environ["WEBHOOK"], body, headers))
