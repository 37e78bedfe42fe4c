"""Answers to three questions: is my env sound, does it need memory, and which settings?"""
