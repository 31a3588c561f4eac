"""`verify`: does a running server say the same from its cache as from nothing?"""
