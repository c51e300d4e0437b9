import os

from sqlalchemy import create_engine, false
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

DATABASE_URL, BROKER_URL = os.environ["DATABASE_URL"], os.environ["BROKER_URL"]

sync_engine = create_engine(DATABASE_URL.replace("+asyncpg", "+psycopg"))
Session, SyncSession = async_sessionmaker(create_async_engine(DATABASE_URL)), sessionmaker(sync_engine)


class Base(DeclarativeBase):
    pass


class Customer(Base):
    __tablename__ = "customers"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    points: Mapped[int] = mapped_column(server_default="0")
    is_welcomed: Mapped[bool] = mapped_column(server_default=false())
