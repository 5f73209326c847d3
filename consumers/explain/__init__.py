"""Why a pod waits and where pods would go, as pure functions of a snapshot."""
