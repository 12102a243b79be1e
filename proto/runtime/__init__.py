"""What every process needs: logs, text files, its lifetime and its errors."""
