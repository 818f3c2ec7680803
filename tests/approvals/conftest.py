import pytest


@pytest.fixture
def mail():
    async def mail(to: str, copies: int = 1) -> str:
        mail.sent.append(to)
        return f"sent to {to}"

    mail.sent = []
    return mail
