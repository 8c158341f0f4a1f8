"""The person's own set-up of an agent, in the sandbox's home. The policy's `filesystem.setup` says what it consists of.

What it promises. At each start the home holds the host's instructions, settings and folders as they are then, whatever
a command did to its copies. Nothing flows back, and what is known as a credential stays out.

How it works. `gathering` decides what the home should hold. It reads the person's home only through `host`, which has
the rules for links and the bounds. `settings` picks the listed keys, `screening` takes credentials out of commands and
addresses, and `credentials` out of text. `rules` leaves out an allow rule that holds one, and has `widening` cut a deny
rule off before it. `markdown` does the same at the head of a skill. From what is left, `known` takes the very values
of the person's variables and logins. `instructions` and `briefing` make the instructions file, and `caches` finds what
is too large to copy. `following` then brings a persistent home up to date, by the resolver. All of it blocks.

Why copies. A mount would show all of a folder, with the `.env` in a skill, and its links would lead nowhere. Agents
also write their own state into their settings, so those are merged key by key.
"""
