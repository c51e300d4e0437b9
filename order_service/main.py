from order_service.handlers import inbox
from order_service.routes import router
from shared.contracts.services import SERVICES
from shared.web.app import create_app

app = create_app(SERVICES["orders"], [router], inbox)
