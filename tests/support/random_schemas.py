"""Random schemas, each with a value that fits it, and the many ways to write such a value."""

import json
from decimal import Decimal

WORDS = [
    "a",
    "ab",
    "name",
    "é",
    "a/b",
    'say "hi"',
    "it's",
    "日本",
    "🙂",
    "x\ny",
    "c:\\d",
    "<b>",
    "",
]
KEYS = ["a", "ab", "id", "é", "a/b", "two words", "🙂", "type", "items"]
NUMBERS = [0, 1, -1, 7, 10, 99, 100, -250, 12345678901234567890, 0.5, -0.125, 19.99, 2.5e-7, 1e21]
PATTERNS = [
    (r"^[a-z]+/\d{2}$", "ab/12"),
    (r"é|🙂", "un 🙂!"),
    (r"^(?=.*[A-Z])(?!.*\s).{3,8}$", "aB/é"),
    (r'^[^"]*"$', 'x\n"'),
]


def example(rng, definitions, depth=0):
    """A schema and a value. What the schema refers to is added to `definitions`."""
    schema, value = rng.choice(MAKERS if depth < 3 else MAKERS[:3])(rng, definitions, depth + 1)
    match rng.randrange(12):
        case 0:
            name = f"d{len(definitions)}"
            definitions[name] = schema
            return {"$ref": f"#/$defs/{name}"}, value
        case 1:
            options = [schema, example(rng, definitions, depth + 1)[0]]
            return {"anyOf": rng.sample(options, 2)}, value
        case 2:
            return {"allOf": [schema, {"minLength": 0, "minItems": 0}]}, value
        case 3:
            return {"enum": [rng.choice(WORDS), value, rng.choice(NUMBERS)]}, value
        case 4 if depth:
            return {}, value
    return schema, value


def _word(rng, definitions, depth):
    value = rng.choice([True, False, None])
    return {"type": ["boolean", "null"]}, value


def _number(rng, definitions, depth):
    value = rng.choice(NUMBERS)
    schema = {"type": rng.choice(["integer", "number"]) if isinstance(value, int) else "number"}
    for keywords, sign in (("minimum exclusiveMinimum", -1), ("maximum exclusiveMaximum", 1)):
        keyword, distance = rng.choice(keywords.split()), rng.choice([0, 0.25, 3, 1000])
        if rng.random() < 0.5 and abs(value) < 1e9 and (distance or keyword[0] == "m"):
            schema[keyword] = value + sign * distance
    return schema, value


def _string(rng, definitions, depth):
    if rng.random() < 0.3:
        pattern, value = rng.choice(PATTERNS)
        return {"type": "string", "pattern": pattern}, value
    value = rng.choice(WORDS)
    limits = [{}, {"maxLength": len(value)}, {"minLength": len(value)}]
    return {"type": "string"} | rng.choice(limits), value


def _array(rng, definitions, depth):
    parts = [example(rng, definitions, depth) for _ in range(rng.randint(1, 3))]
    schemas, values = map(list, zip(*parts, strict=True))
    if rng.random() < 0.4:
        return {"type": "array", "prefixItems": schemas, "items": False}, values
    count = rng.randrange(4)
    limits = [{}, {"maxItems": count}, {"minItems": count}]
    return {"type": "array", "items": schemas[0]} | rng.choice(limits), values[:1] * count


def an_object(rng, definitions, depth):
    parts = {key: example(rng, definitions, depth) for key in rng.sample(KEYS, rng.randint(1, 4))}
    value = {key: parts[key][1] for key in parts if rng.random() < 0.8}
    schema = {
        "type": "object",
        "properties": {key: parts[key][0] for key in parts},
        "required": [key for key in value if rng.random() < 0.5],
        "additionalProperties": False,
    }
    if rng.random() < 0.3:
        schema["additionalProperties"], value["abc"] = example(rng, definitions, depth)
    limits = [{}, {}, {"maxProperties": len(value)}, {"minProperties": len(value)}]
    return schema | rng.choice(limits), value


MAKERS = [_word, _number, _string, _array, an_object, an_object]


def shuffled(rng, value):
    if isinstance(value, dict):
        return {key: shuffled(rng, value[key]) for key in rng.sample(list(value), len(value))}
    return [shuffled(rng, item) for item in value] if isinstance(value, list) else value


def spell(rng, value):
    """JSON for `value`, with its keys, whitespace, escapes and numbers chosen at random."""

    def gap():
        return rng.choice(["", "", " ", "\n", "\t", "\r\n    ", "\n\n" + " " * 48])

    if isinstance(value, dict):
        pairs = shuffled(rng, value).items()
        members = [f"{gap()}{spell(rng, k)}{gap()}:{gap()}{spell(rng, v)}{gap()}" for k, v in pairs]
        return "{" + (",".join(members) or gap()) + "}"
    if isinstance(value, list):
        return "[" + (",".join(gap() + spell(rng, item) + gap() for item in value) or gap()) + "]"
    if isinstance(value, str):
        text = json.dumps(value, ensure_ascii=rng.random() < 0.5)
        escapes = [("/", r"\/"), ("<", r"\u003c"), (r"\u00e9", r"\u00E9"), (r"\n", r"\u000a")]
        return text.replace(*rng.choice(escapes))
    if type(value) not in (int, float) or abs(value) > 1e9:
        return json.dumps(value)
    exact = Decimal(repr(value)).normalize()
    spellings = [repr(value), repr(float(value)), f"{exact:f}"] + ["-0"] * (value == 0)
    if value and (isinstance(value, float) or len(exact.as_tuple().digits) == 1):
        spellings += [f"{exact:e}", f"{exact:E}".replace("+", "")]
    return rng.choice(spellings)
