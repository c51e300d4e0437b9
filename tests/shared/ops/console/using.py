"""What a person does on the page."""

from playwright.sync_api import expect

WELL = "All is well in"
FAILED_MESSAGES = """
WITH made AS (SELECT gen_random_uuid()::text AS name, n FROM generate_series(1, 300) AS n),
lanes AS (INSERT INTO inbox_positions (lane, source) SELECT name, '/sender' FROM made)
INSERT INTO inbox_messages (id, source, event_id, type, subject, sequence, state, attempts, last_error, body)
SELECT name::uuid, '/sender', name, 'note.written.v1', name, 1, 'failed', 1,
    CASE WHEN n <= 180 THEN 'TimeoutError: no answer for ' || name ELSE 'KeyError: there is no bin ' || n END,
    json_build_object('id', name, 'source', '/sender', 'type', 'note.written.v1', 'subject', name, 'aggregateseq', 1,
        'data', json_build_object('name', name, 'act', CASE WHEN n <= 2 THEN 'give_up' ELSE 'behave' END))
FROM made
"""


def search(page, text):
    page.get_by_label("Subject").fill(text)
    page.keyboard.press("Enter")


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def confirm(page, question):
    expect(page.get_by_role("dialog")).to_contain_text(question)
    button(page, "Confirm").click()


def cards(page, text=None):
    return page.locator("#attention > article").filter(has_text=text)


def verdict(page):
    return page.locator("#verdict")


def listed(page):
    """A row that leaves the list while the pointer rests on it stays on the page, marked as gone."""
    return page.locator("#view article:not(.gone)")


def error_line(page, text):
    return cards(page).locator("article").filter(has_text=text)


def outcome(page):
    return page.locator("#outcomes p").first
