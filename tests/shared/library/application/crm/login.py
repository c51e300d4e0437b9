from fastapi import HTTPException, Request


def current_admin(request: Request) -> str:
    if request.cookies.get("session") != "of-ann":
        raise HTTPException(401, "Log in first")
    return "ann"
