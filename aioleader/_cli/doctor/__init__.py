"""`aioleader doctor`: would an election work from here?"""
