"""Reads what lies around the daemons: sockets, the runtime, SELinux, inotify and WSL."""
