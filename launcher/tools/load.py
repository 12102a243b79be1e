from lockstep.launcher.clients.load import Result, measure

__all__ = ["Result", "measure"]
