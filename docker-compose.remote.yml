# Lets workers on other machines join, by publishing PostgreSQL and Redis. Both ask for their
# generated passwords, but neither is encrypted. See "Add another machine" in docs/compose.md.
services:
  postgres:
    ports: ["${SHARE_ADDRESS:?set it to this host's address on a private network}:5432:5432"]
  redis:
    ports: ["${SHARE_ADDRESS}:6379:6379"]
