name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm # Debian, whose Chromium is a plain package
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
