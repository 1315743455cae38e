"""Reads the answer out of a response: lenient about its form, strict about there being only one.

Responses come from a policy in training and can be anything, so everything here takes linear time.
"""
