"""The commands by job, in the order of `gpubus --help`, each with its examples."""

JOBS: dict[str, dict[str, tuple[str, ...]]] = {
    "See what runs": {
        "free": ("free", "free -o json"),
        "ui": ("ui", "ui --port 8000 --no-open"),
        "top": ("top node", "top pod -A"),
        "top node": ("top node", "top node gpu-1 -d", "top nodes -l pool=train -o wide"),
        "top pod": ("top pod -A", "top pods -n ml -l app=llm --sort-by used"),
        "top job": ("top job -A", "top job train"),
        "jobs": ("jobs -A", "jobs train -o yaml"),
        "serving": ("serving -A", "serving --type vllm -o wide"),
    },
    "Find out why a pod waits": {
        "why": ("why notebook", "why deploy/llm -n ml", "why jobset/train"),
        "queue": ("queue", "queue -n ml --sort-by waited", "queue --unfold -o wide"),
        "quota": ("quota", "quota --sort-by borrows", "quota -n ml -o json"),
        "plan": ("plan -f job.yaml", "plan -R -f manifests/", "plan --without gpu-1"),
        "history": ("history --pod job/train", "history --node gpu-1 --gpu 0 --at 03:00"),
    },
    "Count costs and waste": {
        "report": (
            "report --month last",
            "report -l team=vision --by pod --sort-by gpu-hours",
            "report --by label:team --prices prices.csv -o csv",
        ),
        "idle": ("idle", "idle --by namespace"),
        "defrag": ("defrag", "defrag --goal nodes --apply"),
    },
    "Look after the cluster": {
        "doctor": ("doctor", "doctor --preflight --write-values values.yaml"),
        "accounts": ("accounts export accounts.gz", "accounts import accounts.gz"),
        "accounts export": ("accounts export accounts.gz",),
        "accounts import": ("accounts import accounts.gz",),
        "accounts accept-loss": ("accounts accept-loss",),
        "cordon": ("cordon gpu-1 --gpu 0 --reason 'fan is loud'",),
        "uncordon": ("uncordon gpu-1 --gpu 0",),
        "drain": ("drain gpu-1 --gpu 0 --dry-run", "drain gpu-1 gpu-2 --at 22:00"),
    },
    "Try it without GPUs": {
        "up": ("up", "up --nodes nodes.yaml --bus kafka"),
        "fault": ("fault t4 xid --gpu 0 --code 79", "fault t4 stop"),
        "replay": ("replay --nodes nodes.yaml --pods pods.json --policy priced,binpack",),
    },
    "Run the service, as the Helm chart does": {
        "serve": ("serve --kafka kafka:9092",),
        "agent": ("agent --kafka kafka:9092 --node gpu-1",),
        "mps": ("mps --log-level debug",),
    },
    "Set up your shell": {
        "completion": ("completion bash >> ~/.bashrc", "completion zsh >> ~/.zshrc"),
    },
}
EXAMPLES = {name: lines for commands in JOBS.values() for name, lines in commands.items()}
