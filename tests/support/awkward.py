"""Names that a terminal, a page, a spreadsheet or a format could mistake for its own syntax."""

_UNCHANGED = [
    'say "hi"',
    "back\\slash",
    "'twice' \\ &amp; $a$ ${title}",
    "求解 🚀",
    "[/x] a[i] :smile: %s %d",
    "=1+1",
    "</script>",
    "<!--<script>",
    "__proto__",
]
#: Each name, and how it must be displayed. All of these fit a narrow table.
SHORT = {name: name for name in _UNCHANGED} | {
    "two\nlines": "two\\nlines",
    "lone \ud800": "lone \\ud800",
    "\x1b[31mred\0": "\\x1b[31mred\\x00",
    "right\u202eleft": "right\\u202eleft",
}
_SCRIPTS = [
    "</script><script>window.ran = 1</script>",
    '</noscript><img src=x onerror="window.ran = 1">',
]
FOR_PAGES = SHORT | {name: name for name in _SCRIPTS}
FOR_EXPORTS = SHORT | {"long" * 5000: "long" * 5000}
