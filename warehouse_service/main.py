from shared.contracts.services import SERVICES
from shared.web.app import create_app
from warehouse_service.handlers import inbox
from warehouse_service.routes import router

app = create_app(SERVICES["warehouse"], [router], inbox)
