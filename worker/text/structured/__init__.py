"""From a JSON schema to grammar rules that allow every usual spelling of the values that fit.

llguidance's own compiler fixes the order of keys and refuses keywords that it cannot enforce.
Here `document` reads a schema, `kinds` works out what each value may be, and `values` writes
the rules. They never forbid a value that fits, and `document` validates what they let through.
"""
