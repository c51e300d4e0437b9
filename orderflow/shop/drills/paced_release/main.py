from order_service.handlers import inbox
from order_service.jobs import TellShop, tell_shop
from order_service.main import lifespan, routers
from order_service.settings import OrderSettings
from orderflow.shop.drills.paced_release import MAX_PER_SECOND, MAX_RUNNING
from shared.app import create_app
from shared.jobs import Worker
from shared.topology import listed_services

worker = Worker()
worker.on(TellShop, seconds=15, attempts=100, max_running=MAX_RUNNING, max_per_second=MAX_PER_SECOND)(tell_shop)

app = create_app(listed_services()["orders"], routers, inbox, worker=worker, settings=OrderSettings, lifespan=lifespan)
