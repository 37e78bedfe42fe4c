"""`check`: is the env sound, and how should its ranks be laid out?"""
