"""`explain`: how much of the past does a policy use?"""
