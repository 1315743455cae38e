"""An agent as a command. It has only the standard library, so that it starts at once."""

import json
import os
import subprocess
import sys
from urllib.request import Request, urlopen

if __name__ == "__main__":
    body = json.dumps({"messages": json.load(sys.stdin)["messages"]}).encode()
    key = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    with urlopen(Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body, key)) as reply:
        said = json.load(reply)["choices"][0]["message"]["content"]
    print("A log line.")
    if sys.argv[1] == "leaves":
        print(subprocess.Popen(["sleep", "600"]).pid)
    else:
        print(len(said) % 2 if sys.argv[1] == "reward" else "red")
