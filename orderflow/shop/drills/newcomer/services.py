"""The list of services as it is once the newcomer is deployed. Importing this changes the example's topology."""

from orderflow.shop.drills.newcomer import beside
from shared.contracts.services import SERVICES

now = beside(SERVICES, "now")
beginning = beside(SERVICES, "beginning")
