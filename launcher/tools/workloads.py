from lockstep.launcher.clients.workloads import WORKLOADS, Workload

__all__ = ["WORKLOADS", "Workload"]
