"""The tasks of docs/findings.md: each question of a file, with a request for a short reply.

python benchmarks/study_tasks.py reading.jsonl > tasks.jsonl
"""

import json
import sys
from pathlib import Path

for line in Path(sys.argv[1]).read_text(encoding="utf-8").splitlines():
    task = json.loads(line)
    print(json.dumps(task | {"prompt": f"{task['prompt'].strip()} Answer in a few words."}))
